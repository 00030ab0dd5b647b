"""An ordinary Hydra app with Lightning. It imports nothing of the launcher."""

import hydra
import lightning
from hydra.utils import instantiate
from omegaconf import DictConfig


@hydra.main(version_base="1.3", config_path="conf", config_name="train")
def main(config: DictConfig) -> dict[str, float]:
    lightning.seed_everything(config.seed)
    model, data = instantiate(config.model), instantiate(config.data)
    trainer = instantiate(config.trainer, _convert_="all")
    trainer.fit(model, datamodule=data, ckpt_path=config.ckpt_path)
    return {"final_accuracy": trainer.callback_metrics["val_accuracy"]}


if __name__ == "__main__":
    main()
