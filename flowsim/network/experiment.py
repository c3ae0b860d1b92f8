"""The two-layer network, as an experiment."""

from typing import Any

from flowsim.network import cost_model, resources
from flowsim.network.editing import apply_edit
from flowsim.network.frames import require_same_functions
from flowsim.network.init_setting import create_settings
from flowsim.network.job import NetworkJob
from flowsim.network.run import Run
from flowsim.network.start import start
from flowsim.network.weights import read_weights
from flowsim.runs.experiment import Experiment


class NetworkExperiment(Experiment):
    RECORD = Run
    create_settings = staticmethod(create_settings)
    start = staticmethod(start)
    job = staticmethod(NetworkJob)
    check = staticmethod(resources.require_resources)
    memory = staticmethod(resources.memory)
    batch_size = staticmethod(resources.batch_size)
    cost = staticmethod(cost_model.cost)
    file_bytes = staticmethod(cost_model.file_bytes)
    is_predictable = staticmethod(cost_model.is_predictable)
    stand_in = staticmethod(cost_model.stand_in)
    verify = staticmethod(require_same_functions)

    @staticmethod
    def edit(record: Run, source: Any, /) -> Run:
        weights, _ = read_weights(source, record.group)
        return apply_edit(record, weights)
