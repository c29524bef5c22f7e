"""What a trainer that inherits from Shoal's and another is shown: one process, the whole batch."""

import copy
import dataclasses
import pickle
import random
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import shoal
from shoal.integrations import extras
from shoal.integrations.models import is_sharded
from tests.support import harness
from tests.support.served import served

QUIET = {"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}


def on(n, fn):
    """With a launcher's variables, so that `use_cpu=True` gives a distributed state."""
    shared = {"LOCAL_WORLD_SIZE": str(n), "OMP_NUM_THREADS": "1"}
    env = None if n == 1 else lambda rank: shared | {"LOCAL_RANK": str(rank)}
    return harness.unless_failed(harness.outcomes(n, fn, env=env))


class Regression(torch.nn.Module):
    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(4, 4).double() for _ in range(2))
        self.drop = torch.nn.Dropout(0.2)

    def forward(self, x):
        return self.blocks[1](self.drop(self.blocks[0](x)).tanh())


def library():
    """Arguments that derive what GRPO's and sentence-transformers' do, and a trainer like DPO's."""
    import transformers

    @dataclasses.dataclass
    class Config(transformers.TrainingArguments):
        group: int = 1
        rollouts: int | None = None

        def __post_init__(self):
            super().__post_init__()
            self.rollouts = self.rollouts or self.per_device_train_batch_size * self.world_size
            self.dataloader_drop_last |= self.world_size > 1
            if self.rollouts % self.group:
                raise ValueError(f"{self.rollouts} rollouts")

    Config.__module__, Config.__qualname__ = "__main__", "Config"  # So that it can be pickled.
    sys.modules["__main__"].Config = Config

    class Distiller(transformers.Trainer):
        def __init__(self, model, args=None, teacher=None, train_dataset=None):
            args = args or Config("run", **QUIET)
            self.seen = args.per_device_train_batch_size, args.rollouts, args.dataloader_drop_last
            super().__init__(model, args, train_dataset=train_dataset)
            if teacher is not None:
                self.teacher = self.accelerator.prepare_model(teacher.eval(), evaluation_mode=True)
                self.were_sharded = is_sharded(self.teacher), is_sharded(self.model)

        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                target = self.teacher(**inputs)
            return (model(**inputs) - target).square().sum() / self.seen[0]

    from shoal.integrations.transformers import Trainer

    return Config, Distiller, type("Mine", (Trainer, Distiller), {})


@served
def test_a_library_sees_the_whole_batch_however_the_arguments_came_about():
    def work(use_cpu):
        Config, _, Mine = library()

        def config(rows=2, **options):
            return Config("run", per_device_train_batch_size=rows, use_cpu=use_cpu, **options)

        args, dropping, edited = config(group=6), config(dataloader_drop_last=True), config()
        copied = dataclasses.replace(config(), seed=1)
        assert args.world_size == (3 if use_cpu else 1)  # As a stock trainer needs them.
        assert args.per_device_train_batch_size == 2
        edited.rollouts, edited.per_device_train_batch_size = 5, 4
        assert Mine(Regression(), args).seen == (6, 6, False)
        assert Mine(Regression(), args=dropping).seen == (6, 6, True)
        assert Mine(Regression(), edited).seen == (12, 5, False)
        assert Mine(Regression(), config(group=6)).seen == (6, 6, False)
        assert Mine(Regression()).seen == (24, 24, False)
        split = config(accelerator_config={"split_batches": True})
        assert Mine(Regression(), split).seen == (2, 2, False)
        assert Mine(Regression(), dataclasses.replace(config(dataloader_drop_last=True))).seen[2]
        if use_cpu:
            with pytest.raises(ValueError, match="Build the arguments anew"):
                Mine(Regression(), copied)
        with pytest.raises(ValueError, match="6 rollouts"):
            config(group=4)
        assert b"shoal" not in pickle.dumps(args)

        draw, rows = random.Random(0), 2
        for _ in range(40):
            match draw.randrange(8):
                case 0:
                    args = draw.choice([copy.copy, copy.deepcopy])(args)
                case 1:
                    args = pickle.loads(pickle.dumps(args))
                case 2:
                    args = dataclasses.replace(args, seed=1)
                case 3:
                    args = config(args.to_dict()["per_device_train_batch_size"])
                case 4:
                    args = config(args.per_device_train_batch_size)
                case 5:
                    args.per_device_train_batch_size = rows = draw.randint(1, 5)
                case 6:
                    args.per_device_train_batch_size *= 2
                    rows *= 2
            if draw.random() < 0.5:
                args.group = 1
                assert Mine(torch.nn.Identity(), args).seen[0] == args.train_batch_size == 3 * rows

    for use_cpu in False, True:
        on(3, lambda: work(use_cpu))  # noqa: B023


@served
def test_a_teacher_is_divided_like_the_model_and_the_short_batch_is_kept():
    def work(n, shard=False):
        Config, Distiller, Mine = library()
        torch.manual_seed(0)
        rows = [{"x": x} for x in torch.randn(15, 4).double()]
        args = Config("run", per_device_train_batch_size=6 // n, use_cpu=True, **QUIET)
        args.num_train_epochs, args.learning_rate = 1, 0.1
        given = Regression(), args, Regression(), rows
        trainer = Mine(*given, shard=shard) if n > 1 else Distiller(*given)
        assert trainer.train().global_step == 3
        assert trainer.were_sharded == (shard, shard)
        if n > 1:
            assert "100% of the work is divided" in shoal.get_strategy().explain(trainer.teacher)
        return [weight.tolist() for weight in trainer.model.parameters()]

    (expected,) = on(1, lambda: work(1))
    assert_close(on(2, lambda: [work(2), work(2, True)]), [[expected] * 2] * 2)


@served
def test_mistakes_are_told_with_their_repair():
    def work():
        import transformers

        Config, Distiller, Mine = library()
        model, options = Regression(), {"use_cpu": True, **QUIET}
        before = transformers.Trainer(model, Config("run", **options))
        shoal.distribute(model)
        for stock in before, Distiller(model, Config("run", **options)):
            for call in stock.train, stock.evaluate:
                with pytest.raises(shoal.ShoalError, match=r"import Trainer.*times the replicas"):
                    call()

        with pytest.raises(TypeError, match="Shoal's class first"):
            type("Backwards", (Distiller, Mine.__bases__[0]), {})
        early = Config("run", **options)
        del early._given
        with pytest.raises(ValueError, match="top of the script"):
            Mine(model, early)
        transformers.Trainer.save_model = lambda self: None
        with pytest.raises(shoal.ShoalError, match="`_internal_call`"):
            shoal.compat.trainer.require_private_names()

    on(2, work)


@served
def test_arguments_built_after_distribute_leave_other_gpus_alone():
    def work():
        import transformers

        shoal.distribute(Regression())
        gpus = {"is_available": lambda: True, "device_count": lambda: 4}
        with mock.patch.multiple(torch.cuda, **gpus, set_device=mock.DEFAULT) as mocks:
            args = transformers.TrainingArguments("run", ddp_backend="nccl")
        assert not mocks["set_device"].called
        assert (args.device, args.n_gpu) == (shoal.get_strategy().device, 0)

    on(2, work)


def test_no_private_method_of_the_trainer_is_overridden():
    source = Path(extras.__file__).with_name("transformers.py").read_text()
    assert not re.findall(r"super\(\)\._[a-z]\w*", source)


def test_the_oldest_versions_are_those_that_the_extras_declare():
    project = tomllib.loads((harness.ROOT / "pyproject.toml").read_text())["project"]

    def floors(extra):
        for each in project["optional-dependencies"][extra]:
            yield from floors(each[6:-1]) if each.startswith("shoal[") else [each.split(">=")]

    assert {extra: dict(floors(extra)) for extra in extras.OLDEST} == extras.OLDEST


def test_all_unfit_packages_get_one_message(monkeypatch):
    versions = {"accelerate": "1.10.0", "transformers": "4.57.1", "trl": "1.3.0.dev0"}
    monkeypatch.setattr(metadata, "version", versions.get)
    monkeypatch.setattr(extras, "_checked", set())
    repair = 'pip install "transformers>=5.3,<6" "trl>=1.21,<2"'
    with pytest.raises(ImportError, match=repair), extras.needs_extra("trl"):
        pass

    versions.update(transformers="6.0.0rc1", trl="1.21.0")
    warns = pytest.warns(shoal.ShoalWarning, match="`transformers` is 6.0.0rc1")
    with warns as caught, extras.needs_extra("trl"), extras.needs_extra("transformers"):
        pass
    assert len(caught) == 1
