# Nothing is saved and no rule looks, unless debug.config or other keys say so.
{}
