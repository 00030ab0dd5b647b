"""A Hydra app whose points take less time than PyTorch's import."""

import hydra
import torch


@hydra.main(version_base="1.3", config_path=".", config_name="short_torch")
def main(config):
    torch.manual_seed(config.seed)
    inputs = torch.randn(256, 16)
    targets = inputs.sin().sum(1, keepdim=True)
    model = torch.nn.Sequential(
        torch.nn.Linear(16, config.width), torch.nn.ReLU(), torch.nn.Linear(config.width, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), config.lr)
    for _ in range(config.steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    main()
