import ctypes
import functools
import gc
import os
import pathlib
import shutil
import signal

import filelock
import pytest

import mql_tf  # noqa: F401  It must be imported before TensorFlow.

# At the test models' sizes, intra-op threading and XLA optimization only add overhead.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(50_000)  # Tracing creates many objects, and little garbage.


def pytest_collection_modifyitems(items):
    for item in items:
        if {"toy_dataset", "color_task", "c_loader"} & set(
            item.fixturenames
        ):  # These fixtures load spaCy or start a subprocess.
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def sigint_handler():
    """Restores the SIGINT handler: in a shell's background job, subprocesses inherit SIG_IGN."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def two_logical_cpus():
    """Creates 2 logical CPUs for MirroredStrategy, before TensorFlow initializes its devices."""
    import tensorflow as tf

    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], logical_devices
    )


def read_resident_bytes():
    page_count = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture(scope="module", autouse=True)
def release_memory():
    """Frees a module's networks and graphs, which are in reference cycles and take gigabytes."""
    from mql_tf.pretrained import blip

    initial_bytes = read_resident_bytes()
    yield
    if read_resident_bytes() - initial_bytes > 5e8:  # A full collection takes seconds.
        blip.load_text_network.cache_clear()
        gc.unfreeze()  # `mql ask` freezes the objects that it loads.
        gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)


@pytest.fixture(scope="session")
def get_shared_directory(tmp_path_factory):
    """Returns a function that fills a directory once for all xdist workers, and returns it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get_directory(name, fill_directory):
        directory, marker_path = root / f"shared-{name}", root / f"shared-{name}.finished"
        with filelock.FileLock(root / f"shared-{name}.lock"):
            if not marker_path.exists():
                shutil.rmtree(directory, ignore_errors=True)
                fill_directory(directory)
                marker_path.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def toy_sources(get_shared_directory):
    from tests import samples

    return get_shared_directory("toy", samples.write_toy_sources)


@pytest.fixture(scope="session")
def toy_dataset(toy_sources, get_shared_directory):
    from mql_tf.data.dataset import Dataset
    from tests import samples

    build = functools.partial(samples.build_toy_dataset, toy_sources)
    return Dataset.open(get_shared_directory("data", build))


@pytest.fixture(scope="session")
def get_trained_run(toy_dataset, get_shared_directory):
    """Returns a function from a model name to its run on the toy dataset."""
    from mql_tf.runs.run import Run
    from tests import samples
    from trainers.train import train

    def get_run(model):
        settings = samples.TINY_SETTINGS[model] | samples.NO_REGULARIZATION | samples.SHORT_TRAINING
        train_model = functools.partial(train, toy_dataset.directory, model, **settings)
        return Run.open(get_shared_directory(f"run-{model}", train_model))

    return get_run


@pytest.fixture(scope="session")
def get_export(get_trained_run, get_shared_directory):
    from mql_tf.export.saved_model import export_model

    def get_version_directory(model):
        export = functools.partial(export_model, get_trained_run(model).directory)
        return str(get_shared_directory(f"export-{model}", export) / "1")

    return get_version_directory


@pytest.fixture(scope="session")
def get_answerer(get_export):
    from mql_tf.serving.ask import Answerer

    return functools.cache(lambda model: Answerer(get_export(model)))


@pytest.fixture
def color_task(get_shared_directory, monkeypatch):
    from mql_tf.models import registry
    from tests.color_task import create_task, get_paths, use_fake_backbone

    monkeypatch.setattr(registry, "CUSTOM_MODELS", {})
    with use_fake_backbone():
        yield get_paths(get_shared_directory("colors", create_task))


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="session")
def c_loader():
    from tests.servers import CLoader

    with CLoader() as loader:
        yield loader
