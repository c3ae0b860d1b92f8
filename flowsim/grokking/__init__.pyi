from .curves import Curve as Curve
from .curves import curve_metrics as curve_metrics
from .curves import read_curve as read_curve
from .experiment import grok as grok
from .milestones import Metrics as Metrics
from .milestones import metrics as metrics
from .run import GrokRun as GrokRun
from .settings import GrokSettings as GrokSettings
