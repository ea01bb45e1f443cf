site_name: torch2trt
site_description: A PyTorch to TensorRT converter that gives eager's result, or an error that says why and where

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

hooks: [scripts/site_hooks.py]

validation:  # --strict fails on each of these
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guide:
      - guide/first-conversion.md
      - guide/command-line.md
      - guide/segmentation.md
      - guide/detection.md
      - guide/dynamic-shapes.md
      - guide/state.md
      - guide/torch-compile.md
      - guide/half-and-int8.md
      - guide/new-weights.md
      - guide/wrong-result.md
      - guide/jetson.md
      - guide/cpp-and-triton.md
      - guide/serving.md
      - guide/from-nvidia.md
      - guide/custom-converters.md
  - Reference:
      - API: reference/api.md
      - reference/command.md
      - reference/conversion.md
      - reference/running.md
      - reference/precision.md
      - reference/operators.md
      - reference/torch-functions.md
      - reference/limits.md
      - reference/branches.md
      - reference/comparison.md
      - reference/plugins.md
      - reference/formats.md
  - Results:
      - results/tested.md
      - Speed: results/speed.md
      - results/costs.md
      - results/accuracy.md
      - results/precision.md
      - results/models.md
  - Internals:
      - internals/index.md
      - internals/reasons.md
      - internals/extending.md
      - internals/developing.md
