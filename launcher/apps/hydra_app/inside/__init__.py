"""What runs inside the app's own process, with its Hydra, once it has reached `@hydra.main`.

Every run of the app imports this, so it imports little of the launcher, and no Pydantic.
"""
