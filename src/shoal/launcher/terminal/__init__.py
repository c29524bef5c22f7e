"""The workers' output, and what is typed at the chief's debugger."""
