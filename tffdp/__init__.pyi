from .algorithms import Algorithm as Algorithm
from .analysis import Comparison as Comparison
from .analysis import compare as compare
from .data import DataUnavailable as DataUnavailable
from .data import FederatedData as FederatedData
from .data import load as load
from .errors import TrainingWarning as TrainingWarning
from .errors import UsageError as UsageError
from .privacy.calibration import calibrate as calibrate
from .privacy.plan import Plan as Plan
from .privacy.samplers import cohorts as cohorts
from .runs.log import CsvLogger as CsvLogger
from .runs.run import Run as Run
from .runs.run import load_run as load_run
from .tff_engine.adapters import tff_datasets as tff_datasets
from .tff_engine.adapters import tff_model as tff_model
from .tff_engine.aggregator import aggregator as aggregator
from .tff_engine.fed_avg import tff_fed_avg as tff_fed_avg
from .tff_runtime.worker import stop_tff_worker as stop_tff_worker
from .tff_runtime.worker import tff as tff
from .tools.attack import attack as attack
from .tools.auditing import Audit as Audit
from .tools.auditing import audit as audit
from .tools.explanations import Explanation as Explanation
from .tools.explanations import explain as explain
from .tools.reports import Report as Report
from .tools.reports import report as report
from .tools.studies import reproduce as reproduce
from .tools.sweeps import Sweep as Sweep
from .tools.sweeps import sweep as sweep
from .training.train import train as train

SCHEDULES: tuple[str, ...]
__version__: str
