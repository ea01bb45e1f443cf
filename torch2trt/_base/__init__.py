"""What every stage uses: errors, trees of values, files and limits."""
