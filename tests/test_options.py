"""Every public option changes a result, so that ignoring one fails a test."""

import contextlib
import copy
import io
import tempfile
import warnings
from dataclasses import is_dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from matplotlib import pyplot as plt
from pyro import distributions as dist
from torch import nn

import pyro_ib as ib
from pyro_ib.diagnostics.diagnose import Diagnosis
from pyro_ib.imitation import VAIL, VAIRL, PointMaze, record
from tests.cases import blobs, communities, fit, marked_graphs, small_vib
from tests.public import inherited, marked_as_covered, signatures

X, Y = DATA = blobs(30)
NEW = blobs(30, 1)
NOISY = Y.where(torch.arange(30) % 4 > 0, 0)
REAL = X, Y == 0
JOINT = np.random.default_rng(6).dirichlet(np.full(6, 0.3), 12)
"""With 3 clusters and β = 0.05, it has local optima."""
SMALL = {"latent": 2, "hidden": (8,)}
PPO = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}


def plain(value):
    """Return a result as data that compares by value."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return repr(value.tolist())
    if isinstance(value, pd.DataFrame | pd.Series):
        return value.to_csv()
    if isinstance(value, torch.distributions.Distribution):
        return plain(value.mean)
    if isinstance(value, plt.Axes):
        shapes = [each.get_xydata() for each in value.lines]
        shapes += [each.get_text() for each in (*value.texts, *value.get_xticklabels())]
        return plain([*shapes, *((each.get_offsets(), each.get_facecolor()) for each in value.collections)])
    if is_dataclass(value):
        return plain(list(vars(value).values()))
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    assert isinstance(value, str | int | float | None), f"{type(value)} does not compare by value"
    return repr(value)


@cache
def built(name):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return {
            "VIB": small_vib,
            "VDB": lambda: ib.VDB(4, **SMALL),
            "VGAN": lambda: ib.VGAN(4, **SMALL),
            "MIB": lambda: ib.MIB(4, 4, **SMALL),
            "GIB": lambda: ib.GIB(4, 3, latent=2),
            "Pair": own,
            "SubgraphIB": lambda: ib.SubgraphIB(3, 2, width=4, depth=1),
            "DistributedIB": lambda: ib.DistributedIB(4, 3, hidden=(8,)),
            "mixed": lambda: small_vib(prior=ib.MixturePrior(2)),
            "DiscreteIB": lambda: ib.DiscreteIB(JOINT),
            "VIBRegressor": lambda: ib.VIBRegressor(epochs=1, random_state=0).fit(X.numpy(), X[:, 0].numpy()),
            "imitation.VAIL": lambda: learner(VAIL),
            "imitation.VAIRL": lambda: learner(VAIRL),
        }[name]()


class OwnProgram(ib.Program):
    """A guide with two codes, or its model with two targets."""

    def __init__(self, observes):
        super().__init__()
        self.net, self.observes = nn.Linear(1 if observes else 4, 3), observes

    def forward(self, x, y=None):
        with pyro.plate("rows", len(x)):
            for place, name in enumerate("ab"):
                z = pyro.sample(name, dist.Normal(0.0 if self.observes else self.net(x)[:, place], 1.0))
                if self.observes:
                    pyro.sample(f"y_{name}", dist.Categorical(logits=self.net(z[..., None])), obs=y)


def own(**options):
    return ib.Pair(OwnProgram(True), OwnProgram(False), **options)


def layer(inputs=4, outputs=5):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return nn.Linear(inputs, outputs)


class Counts(nn.Linear):
    def forward(self, z):
        return dist.Poisson(super().forward(z)[..., 0].exp())


def outcome(pair, data=DATA, **options):
    """The losses of a short fit, and the weights that it leaves."""
    history = fit(pair, data, **{"epochs": 2, "batch_size": 15, **options})
    return history["loss"], sum(each.sum() for each in pair.parameters())


def trained(kind, *arguments, data=DATA, **fixed):
    def run(data=data, **options):
        return outcome(kind(*arguments, **copy.deepcopy({**fixed, **options})), data)

    return run


def method(name, call, *arguments):
    return lambda **options: getattr(built(name), call)(*arguments, **options)


def on(function, name, *arguments, **fixed):
    return lambda **options: function(built(name), *arguments, **{**fixed, **options})


def course(kind, *arguments, **fixed):
    def run(**options):
        elbo, pair = ib.BetaELBO(kind(*arguments, **{**fixed, **options})), built("VIB")
        return [elbo.differentiable_loss(pair.model, pair.guide, *DATA) for _ in range(5)]

    return run


def objective(**options):
    """The loss, and the shape in which the guide drew its code at each of its runs."""
    pair, shapes = built("VIB"), []
    elbo = ib.BetaELBO(**{"num_particles": 2, **options})
    return elbo.loss(pair.model, lambda *args: shapes.append(pair.guide(*args).shape), *DATA), shapes


def by_recipe(validation=None, **options):
    """Its validation labels are wrong, so that the first epochs are the best."""
    pair = small_vib()
    pair.recipe = ib.Recipe(**{"epochs": (1, 30), "steps": 3, **options})
    history = fit(pair, DATA, validation=validation and (X, (Y + 1) % 3))
    return history, history.attrs["kept_epoch"], pair.encode(X)


def printed(function):
    def run(**options):
        with contextlib.redirect_stderr(io.StringIO()) as text:
            function(**options)
        return bool(text.getvalue())

    return run


def written(function):
    def run(checkpoint=False):
        with tempfile.TemporaryDirectory() as folder:
            function(checkpoint=folder if checkpoint else None)
            return any(Path(folder).iterdir())

    return run


def swept(**options):
    settings = {"data": DATA, "betas": [0.1], "seeds": 1, "epochs": 3, "progress": False}
    return ib.sweep(own(), **{**settings, **options}).runs


def drawn(**options):
    found = ib.to_arviz(built("VIB"), **{"data": DATA, "draws": 4, **options})["posterior"]["z"]
    return found.values, found["row"].values


def head(**options):
    settings = {"draws": 2, "chains": 1, "warmup": 1, **options}
    found = ib.bayesian_head(built("VIB"), (X, NOISY), **settings)["log_likelihood"]["y"]
    return found.values, found["row"].values


def estimated(kind, y):
    def run(sample_weight=None, **options):
        model = kind(**{"epochs": 3, "random_state": 0, **options}).fit(X.numpy(), y.numpy(), sample_weight)
        return model.transform(X.numpy())

    return run


def remembering(**options):
    (pair := small_vib()).remember(X, **options)
    return pair.novelty(X)


def path():
    return pd.DataFrame(
        {"epoch": [1, 2], "beta": [0.1, 1], "information_a": [1, 0], "path_distortion": [0, 1]}
    )


def recorded(**options):
    plane = ib.InformationPlane(nn.Sequential(layer(4, 1)), ["0"], DATA, **options)
    for epoch in range(6):
        plane.record(epoch)
    return plane.table


def animated(**options):
    animation = ib.plots.animate_plane(recorded(held_out=NEW), **options)
    animation._draw_was_started = True
    return animation._fig.axes[0]


def axes_of(function):
    """What a plot leaves on axes of the caller's, which it is given or not."""

    def run(ax=False):
        mine = plt.figure().add_subplot()
        plt.figure()
        function(ax=mine if ax else None)
        return mine.has_data()

    return run


def exported_piece(**options):
    class Mine(ib.Pair):
        def variables(self, run):
            yield ib.Variable("constant_data", "mine", ("draw",), torch.ones(run.count), **options)

    return ib.to_arviz(Mine(OwnProgram(True), OwnProgram(False)), DATA, 2)["constant_data"]["mine"].dims


def learner(kind, expert=None, **options):
    env = PointMaze()
    return kind(env, record(env, expert or env.expert, 1), **{"ppo": PPO, **options})


def learnt(kind, steps=8):
    return lambda **options: learner(kind, **options).learn(steps, progress=False)


def retrained(name, **options):
    return built(name).train_new(PointMaze(), 8, **{"progress": False, **options}).predict(np.ones(2))


def refusal(function):
    """An option that only hardware could show is read if a value that cannot be is refused."""

    def run(**options):
        try:
            function(**options)
        except ValueError as error:
            return str(error)

    return run


def loaded(**options):
    with tempfile.TemporaryDirectory() as folder:
        ib.save(built("VIB"), folder)
        ib.load(folder, **options)


class Given(dict):
    """A changed value that needs other arguments, which both calls then get."""

    def __init__(self, value, **others):
        super().__init__(others)
        self.value = value


class Covered(str):
    """The name of a test that fails when the option is ignored."""


IMAGES = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
HISTORY = pd.DataFrame({"epoch": [1, 2], "loss": [2.0, 1.0], "rate": [1.0, 3.0], "beta": [0.1, 0.2]})
GRAPH = communities(30, val_mask=torch.arange(30) >= 15)
BITS, DRAWS = {"unit": "bits"}, {"draws": 5, "seed": 1}
ADVERSARIAL = {"max_rate": 0.01, "latent": 3, "hidden": (4,), "gradient_penalty": 5.0, "step_size": 0.5}
ESTIMATOR = {"beta": 0.5, "max_rate": 0.1, "latent": 3, "epochs": 2, "validation": 0.4, "random_state": 1}
ESTIMATOR |= {"method": "dib", "forget": -1}
MARKED, GROUPED = marked_graphs(30), (X, Y, torch.arange(30) % 2)
WEIGHTS = np.arange(30.0) + 1

CHANGES = [
    ("Anneal", course(ib.Anneal, 0.1, 1, steps=5), {"during": (0.3, 1), "shape": "cubic", "steps": 9}),
    ("WarmUp", course(ib.WarmUp, 1, steps=9), {"share": 0.9, "steps": 20}),
    ("DualAscent", course(ib.DualAscent, 0.5), {"step_size": 0.3, "start": 0.5}),
    (
        "BetaELBO",
        objective,
        {"beta": 0.5, "num_particles": 3, "vectorize_particles": False, "max_plate_nesting": 3},
    ),
    (
        "Finding",
        lambda **o: "WARNING" in repr(Diagnosis((ib.Finding("a", 0, "b", **o),), None)),
        {"advice": "c"},
    ),
    ("Variable", exported_piece, {"averaged": True}),
    (
        "ImageAugmentation",
        lambda **o: ib.ImageAugmentation(**o)(IMAGES),
        dict.fromkeys(("rotation", "shear", "shift", "zoom", "stretch", "stroke", "dropout"), 0.5),
    ),
    ("TableMasking", lambda **o: ib.TableMasking(**o)(X), {"share": 0.8}),
    (
        "MixturePrior",
        lambda **o: ib.MixturePrior(2, **o)().log_prob(X[:, :2]),
        {"components": 3, "spread": 2.0},
    ),
    (
        "Recipe",
        by_recipe,
        {
            "beta": 0.5,
            "learning_rate": 0.1,
            "epochs": 2,
            "steps": 4,
            "batch_size": 10,
            "particles": 2,
            "cosine": False,
            "average": Given(0.5, steps=25),
            "patience": Given(0.5, steps=30, validation=True, beta=0.0),
            "monitor": Given(None, validation=True, beta=0.0),
            "until_flat": Given(1, steps=20, learning_rate=1e-9),
            "validate_every": Given(2, validation=True),
            "wait_for_beta": Given(False, validation=True, beta=ib.WarmUp(1.0, 1.0)),
        },
    ),
    ("Pair", lambda **o: outcome(own(**o)), {"recipe": ib.Recipe(0.1)}),
    ("Pair", lambda **o: own(**o).encode(X), {"code": "a"}),
    ("Pair", lambda **o: own(**o).predict(X), {"target": "y_a"}),
    ("Pair", None, {"max_rate": Covered("test_it_meets_a_budget_and_resumes_from_a_checkpoint")}),
    (
        "VIB",
        trained(ib.VIB, 4, num_classes=3, **SMALL),
        {
            "num_classes": 4,
            "max_rate": 0.1,
            "latent": 3,
            "hidden": (4,),
            "dropout": 0.5,
            "encoder": Given(layer(), standardize=True),
            "prior": ib.MixturePrior(2),
            "likelihood": Given(Counts(2, 1), num_classes=None),
            "multilabel": Covered("test_multilabel_learns_from_partly_known_rows"),
            "standardize": False,
        },
    ),
    (
        "VIB",
        trained(ib.VIB, 4, 3, data=GROUPED, num_groups=2, **SMALL),
        {
            "num_groups": Covered("test_a_code_forgets_its_group_and_beta_zero_does_not"),
            "forgetting": 1.0,
        },
    ),
    (
        "CEB",
        trained(ib.CEB, 4, 3, **SMALL),
        {
            "max_rate": 0.1,
            "latent": 3,
            "hidden": (4,),
            "dropout": 0.5,
            "encoder": Given(layer(), standardize=True),
            "standardize": False,
        },
    ),
    (
        "DistributedIB",
        trained(ib.DistributedIB, 4, num_classes=3, hidden=(8,)),
        {"num_classes": 4, "groups": [[0, 1]], "latent": 3, "hidden": (4,)},
    ),
    ("DistributedIB", lambda **o: ib.DistributedIB(4, 3, **o).path_point(*DATA)["path_cost"], {"price": 0.5}),
    ("DistributedIB.feature_information", method("DistributedIB", "feature_information", X), {"seed": 1}),
    ("DistributedIB.told_apart", method("DistributedIB", "told_apart", X, 0), {"values": 3, "labels": Y}),
    (
        "SubgraphIB",
        trained(ib.SubgraphIB, 3, data=MARKED, num_classes=2, width=4, depth=1),
        {
            "num_classes": 3,
            "edge_features": Given(2, data=marked_graphs(30, edge_features=True)),
            "coins": "nodes",
            "alpha": 0.5,
            "network": Covered("test_a_users_network_learns_and_is_saved"),
            "multilabel": Covered("test_regression_counts_and_labels_may_have_gaps"),
            "width": 5,
            "depth": 2,
            "pooling": "sum",
            "latent": 3,
            "components": 2,
        },
    ),
    ("SubgraphIB", lambda **o: ib.SubgraphIB(3, **o).predict(MARKED[0], 1).shape, {"outputs": 2}),
    *[(f"SubgraphIB.{call}", method("SubgraphIB", call, MARKED[:4]), DRAWS) for call in ("predict", "rates")],
    ("SubgraphIB.bounds", method("SubgraphIB", "bounds", MARKED[:4]), {**DRAWS, "entropy": 2.0}),
    ("MIB.rates", lambda **o: ib.MIB(4, **SMALL).rates(X, **o), DRAWS),
    ("Pair.rates", method("mixed", "rates", X), DRAWS),
    ("Pair.remember", remembering, {"validation": NEW[0]}),
    ("group_probe", partial(ib.group_probe, X, NOISY), {"seed": 1}),
    ("VIB", lambda **o: small_vib(None, **o).predict(X).shape, {"outputs": 2}),
    (
        "MIB",
        trained(ib.MIB, 4, data=(X, NEW[0]), features_2=4, **SMALL),
        {
            "latent": 3,
            "hidden": (4,),
            "dropout": 0.5,
            "critic": "infonce",
            "sharpness": 2.0,
            "shared": True,
            "augment": Given(ib.TableMasking(0.9), features_2=None, data=X),
            "encoder_1": layer(),
            "encoder_2": layer(),
        },
    ),
    ("MIB", lambda **o: ib.MIB(4, **SMALL, **o).encode(X, 1), {"features_2": 4}),
    ("VDB", trained(ib.VDB, 4, data=REAL, **SMALL), {**ADVERSARIAL, "encoder": layer()}),
    (
        "VGAN",
        trained(ib.VGAN, 4, data=X, noise=12, **SMALL),
        {**ADVERSARIAL, "encoder": layer(), "noise": 13, "generator": layer(12, 4)},
    ),
    ("DiscreteIB", lambda **o: ib.DiscreteIB(JOINT, **o).encode(), {"clusters": 2}),
    *[(f"DiscreteIB.{call}", method("DiscreteIB", call), {"x": [1]}) for call in ("encode", "predict")],
    *[(f"{name}.predict", method(name, "predict", X), DRAWS) for name in ("Pair", "VIB", "VDB", "VGAN")],
    *[
        (
            f"{name}.bounds",
            method(name, "bounds", X),
            {"y": y, **{option: Given(value, y=y) for option, value in {**DRAWS, **more}.items()}},
        )
        for names, y, more in ((("Pair", "VIB"), Y, {"entropy": 2.0}), (("VDB", "VGAN"), Y == 0, {}))
        for name in names
    ],
    (
        "VGAN.paper",
        trained(partial(ib.VGAN.paper, (1, 8, 8)), data=IMAGES, width=2),
        {"max_rate": None, "noise": 3, "width": 3, "gradient_penalty": 1e6},
    ),
    ("VGAN.paper", refusal(ib.VGAN.paper), {"in_features": (3, 7, 7)}),
    ("VGAN.sample", lambda seed=0: built("VGAN").sample(2, seed=seed), {"seed": 1}),
    (
        "fit",
        lambda **o: outcome(small_vib(), **o),
        {
            "data": NEW,
            "beta": 0.5,
            "epochs": 3,
            "batch_size": 10,
            "validation": 0.2,
            "seed": 1,
            "learning_rate": 0.1,
            "encoder_learning_rate": 0.1,
            "sample_weight": WEIGHTS,
            "class_weight": [1, 2, 3],
            "particles": 2,
            "patience": Given(1, validation=(X, (Y + 1) % 3), epochs=5, beta=0.0),
            "average": Given(0.9, epochs=15),
            "bfloat16": True,
            "compile": Covered("test_a_module_that_branches_on_values_is_named"),
            "callback": Covered("test_what_a_callback_changes_reaches_a_replayed_step"),
            "replay": Covered("test_a_long_fit_is_replayed_unless_told_not_to"),
            "deterministic": Covered("test_deterministic_algorithms_are_on_for_the_fit_alone"),
            "distributed": Covered("test_a_fit_that_is_not_distributed_is_each_ranks_own"),
        },
    ),
    (
        "fit",
        lambda **o: fit(small_vib(), DATA, epochs=1, validation=NEW, **o),
        {"validation_weight": WEIGHTS},
    ),
    ("fit", lambda **o: outcome(ib.GIB(4, 3, latent=2), GRAPH, batch_size=5, **o), {"fanout": [1]}),
    ("fit", refusal(lambda **o: outcome(small_vib(), **o)), {"device": "cuda:99"}),
    ("fit", printed(lambda **o: outcome(small_vib(), **o)), {"progress": True}),
    ("fit", written(lambda **o: outcome(small_vib(), **o)), {"checkpoint": True}),
    ("sweep", swept, {"data": NEW, "betas": [0.3], "seeds": [1], "validation": 0.4, "term": "a"}),
    ("sweep", swept, {"n_jobs": Covered("test_a_dask_cluster_gives_the_serial_result")}),
    ("sweep", printed(swept), {"progress": True}),
    ("sweep", written(swept), {"checkpoint": True}),
    ("load", refusal(loaded), {"device": "cuda:99"}),
    (
        "to_arviz",
        drawn,
        {
            "data": NEW,
            "draws": 3,
            "coords": {"row": range(1, 31)},
            "max_bytes": 5e3,
            "batch_size": 7,
            "seed": 1,
        },
    ),
    (
        "bayesian_head",
        head,
        {
            "draws": 3,
            "chains": 2,
            "warmup": 8,
            "components": 1,
            "prior_scale": 0.1,
            "regression": True,
            "coords": {"row": range(1, 31)},
            "seed": 1,
        },
    ),
    (
        "diagnose",
        lambda data=DATA, **o: ib.diagnose(built("VIB"), data, **o),
        {"data": NEW, "training": NEW, "seed": 1},
    ),
    ("log_predictive_density", on(ib.log_predictive_density, "VIB", DATA), DRAWS),
    (
        "log_predictive_density",
        on(ib.log_predictive_density, "GIB", GRAPH, draws=2),
        {"nodes": torch.arange(9)},
    ),
    (
        "InformationPlane",
        recorded,
        {"held_out": NEW, "epochs": 2, "snapshots": Given(2, epochs=5), "estimator": ib.kernel_information},
    ),
    (
        "binned_information",
        partial(ib.binned_information, X[:, :1]),
        {"labels": Y, "bins": 3, "width": 2.0, **BITS},
    ),
    ("kernel_information", partial(ib.kernel_information, X), {"labels": Y, "noise_variance": 1.0, **BITS}),
    ("decoder_information", partial(ib.decoder_information, *DATA), {"seed": 1, **BITS}),
    *[
        (name, partial(getattr(ib, name), JOINT), BITS)
        for name in ("entropy", "conditional_entropy", "mutual_information")
    ],
    (
        "conditional_mutual_information",
        partial(ib.conditional_mutual_information, JOINT.reshape(3, 4, 6)),
        BITS,
    ),
    ("kl_divergence", partial(ib.kl_divergence, *JOINT[:2]), BITS),
    (
        "discrete_ib",
        partial(ib.discrete_ib, JOINT, 0.05, clusters=3),
        {"clusters": 2, "restarts": 0, "seed": 1},
    ),
    (
        "discrete_curve",
        partial(ib.discrete_curve, JOINT, betas=[0.05], clusters=3),
        {"betas": [0.5], "clusters": 2, "restarts": 0, "seed": 1},
    ),
    ("discrete_curve", lambda y=Y: ib.discrete_curve(Y.numpy(), y.numpy(), betas=[0.1]), {"y": NOISY}),
    ("gaussian_curve", partial(ib.gaussian_curve, X.T.cov(), 2), {"betas": [0.1]}),
    (
        "linear_probe",
        partial(ib.linear_probe, X, NOISY, *NEW, labels_per_class=1, repeats=3),
        {"labels_per_class": 5, "repeats": 2, "seed": 1},
    ),
    *[
        row
        for name, y, more in (("VIBClassifier", Y, {"class_weight": {0: 5}}), ("VIBRegressor", X[:, 0], {}))
        for row in (
            (name, estimated(getattr(ib, name), y), {**ESTIMATOR, **more}),
            (name, refusal(estimated(getattr(ib, name), y)), {"device": "cuda:99"}),
            (f"{name}.fit", estimated(getattr(ib, name), y), {"sample_weight": WEIGHTS}),
        )
    ],
    ("VIBRegressor.predict", method("VIBRegressor", "predict", X.numpy()), {"return_std": True}),
    ("VIBRegressor.predict_interval", method("VIBRegressor", "predict_interval", X.numpy()), {"level": 0.5}),
    *[
        row
        for name, plot, more in (
            ("animate_plane", animated, {"split": "held-out"}),
            (
                "plot_plane",
                lambda **o: ib.plots.plot_plane(recorded(held_out=NEW), **o),
                {"split": "held-out"},
            ),
            ("plot_budget", partial(ib.plots.plot_budget, HISTORY, 1.0), {}),
            ("plot_history", partial(ib.plots.plot_history, HISTORY), {"column": "rate"}),
            ("plot_codes", on(ib.plots.plot_codes, "VIB", X), {"y": Y, "rows": 9}),
            ("plot_curve", lambda **o: ib.plots.plot_curve(ib.gaussian_curve(X.T.cov(), 2), **o), {}),
            ("plot_dimensions", on(ib.plots.plot_dimensions, "VIB", X), {}),
            ("plot_reliability", on(ib.plots.plot_reliability, "VIB", DATA), {}),
            ("plot_path", partial(ib.plots.plot_path, path()), {}),
            ("plot_told_apart", on(ib.plots.plot_told_apart, "DistributedIB", X, 0), {"labels": Y}),
            (
                "plot_subgraph",
                on(ib.plots.plot_subgraph, "SubgraphIB", MARKED[0]),
                {"positions": MARKED[0].x[:, :2], "labels": ["a"] * MARKED[0].num_nodes},
            ),
            ("plot_samples", partial(ib.plots.plot_samples, X), {"real": NEW[0]}),
            ("plot_neighborhood", on(ib.plots.plot_neighborhood, "GIB", GRAPH, 0), {}),
        )
        for row in ((f"plots.{name}", plot, more), (f"plots.{name}", axes_of(plot), {"ax": True}))
    ],
    ("plots.plot_neighborhood", refusal(on(ib.plots.plot_neighborhood, "GIB", GRAPH, 0)), {"layer": 99}),
    *[
        row
        for kind, more in ((VAIL, {"state_only": True}), (VAIRL, {}))
        for name in [f"imitation.{kind.__name__}"]
        for row in (
            (
                name,
                learnt(kind),
                {"max_rate": 0.01, "gradient_penalty": 5.0, "seed": 1, "ppo": {**PPO, "n_steps": 16}, **more},
            ),
            (
                f"{name}.learn",
                printed(lambda kind=kind, **o: learner(kind).learn(8, **o)),
                {"progress": False},
            ),
            (name, learnt(kind, 24), {"updates": 1, "replay": 1, "standardize": True}),
            (name, refusal(partial(learner, kind, lambda _: np.full(2, 3.0))), {"unclipped": True}),
            (f"{name}.learn", lambda kind=kind, **o: learner(kind).learn(16, **o), {"cloning": 1.0}),
            (f"{name}.clone", lambda kind=kind, **o: learner(kind).clone(**{"steps": 1, **o}), {"steps": 2}),
            (
                f"{name}.clone",
                printed(lambda kind=kind, **o: learner(kind).clone(1, **o)),
                {"progress": False},
            ),
            (f"{name}.predict", method(name, "predict", np.zeros(2)), {"deterministic": False}),
            (f"{name}.train_new", partial(retrained, name), {"seed": 1, "ppo": {"learning_rate": 0.1}}),
            (f"{name}.train_new", printed(partial(retrained, name)), {"progress": True}),
        )
    ],
    (
        "imitation.PointMaze",
        lambda **o: record(PointMaze(**o), lambda _: np.ones(2), 1)["returns"],
        {"mirrored": True},
    ),
    ("imitation.PointMaze.reset", lambda seed=0: PointMaze().reset(seed=seed)[0], {"seed": 1}),
    ("imitation.PointMaze.reset", refusal(lambda **o: PointMaze().reset(**o)), {"options": {"start": 0}}),
    (
        "imitation.record",
        lambda **o: record(PointMaze(), lambda _: np.ones(2), 1, **o)["returns"],
        {"seed": 1},
    ),
]
CASES = {
    f"{name}:{option}": (run, option, value) for name, run, own in CHANGES for option, value in own.items()
}
BATCH_ARGUMENTS = {"VIB.findings:group"}
"""Not options: ``fit`` hands a protocol's method every array of the batch."""
ON_GRAPHS = ("GIB", "DGI")
"""Their options are in tests/test_graph_options.py."""
UNCHANGED = {}


def result(run, options):
    pyro.set_rng_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return plain(run(**copy.deepcopy(options)))


@pytest.mark.parametrize("case", CASES)
def test_an_option_changes_the_result(case):
    run, option, value = CASES[case]
    if isinstance(value, Covered):
        sources = (path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
        assert any(f"def {value}(" in source for source in sources)
        return
    others, value = (dict(value), value.value) if isinstance(value, Given) else ({}, value)
    if (key := (run, repr(others))) not in UNCHANGED:
        UNCHANGED[key] = result(run, others)
        assert result(run, others) == UNCHANGED[key], "the result changes by itself"
    assert result(run, {**others, option: value}) != UNCHANGED[key]


def test_every_public_option_has_a_case():
    public = {
        f"{name}:{option}"
        for name, parameters in signatures().items()
        for option, _, default in parameters
        if default is not None and not name.startswith(ON_GRAPHS)
    }
    own = {each for each in public if not inherited(each.partition(":")[0])}
    assert own - BATCH_ARGUMENTS - marked_as_covered() - set(CASES) == set()
    assert set(CASES) - public == set()


@pytest.mark.parametrize(
    ("option", "call"),
    [
        ("repeats", lambda: ib.linear_probe(*DATA, *NEW, repeats=3)),
        ("seed", lambda: ib.linear_probe(*DATA, *NEW, seed=3)),
        ("bins", lambda: ib.binned_information(X[:, :1], bins=3, width=4.0)),
        ("snapshots", lambda: ib.InformationPlane(nn.Sequential(layer()), ["0"], DATA, snapshots=3)),
        ("entropy", lambda: built("VIB").bounds(X, entropy=1.0)),
        ("real", lambda: ib.plots.plot_samples(IMAGES, IMAGES)),
    ],
)
def test_an_option_that_others_leave_without_effect_is_named(option, call):
    with pytest.warns(UserWarning, match=f"{option} has no effect"):
        call()
