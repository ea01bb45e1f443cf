"""The public tools around a conversion: check, reference, verify and diagnose."""
