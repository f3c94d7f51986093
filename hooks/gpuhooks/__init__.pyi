from gpuhooks.analysis.report.model import JobReport as JobReport
from gpuhooks.api.phases import Phase as Phase
from gpuhooks.api.phases import current_phase as current_phase
from gpuhooks.api.phases import phase as phase
from gpuhooks.api.reports import report as report
from gpuhooks.system.errors import Failure as Failure

__version__: str
