from . import grokking as grokking
from . import plots as plots
from .analysis.network import analyze as analyze
from .analysis.wide_check import check_wide_model as check_wide_model
from .analysis.wide_prediction import predict as predict
from .experiments.dispatch import load as load
from .experiments.dispatch import resume as resume
from .explorer.api import view as view
from .groups import Group as Group
from .groups import group as group
from .network.api import ensemble as ensemble
from .network.api import estimate as estimate
from .network.api import simulate as simulate
from .network.run import Run as Run
from .network.settings import Settings as Settings
from .reports.dispatch import report as report
from .studies.dataset import load_study as load_study
from .studies.estimating import estimate_sweep as estimate_sweep
from .studies.sweeping import sweep as sweep
from .support.errors import FlowsimError as FlowsimError
from .support.errors import InputError as InputError
from .support.errors import StoreError as StoreError

__version__: str
