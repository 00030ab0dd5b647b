"""Pure functions from a config to a frozen `RunPlan`. Nothing here reads data."""
