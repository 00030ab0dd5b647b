"""The tensor debugger: what is measured, the store and its reader, and the rules."""
