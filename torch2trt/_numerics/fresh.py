from .._capture.inputs import within_limits as within_limits
