"""The types that the public functions return. `kernelmut.api` imports this module when one is asked for."""

from kernelmut.analysis.cover.synthesis import Synthesis
from kernelmut.analysis.scoring.difference import Difference
from kernelmut.analysis.scoring.league import League
from kernelmut.analysis.scoring.mutant_details import MutantDetails
from kernelmut.analysis.scoring.scores import Score
from kernelmut.analysis.scoring.summary import MatrixSummary
from kernelmut.api.audit import AuditResult
from kernelmut.api.cheats import CheatsResult
from kernelmut.api.init import InferredSchema
from kernelmut.api.ladder import LadderResult
from kernelmut.api.referee import RefereeResult
from kernelmut.api.run import RunResult
from kernelmut.api.tolerance import CalibrationResult, ToleranceResult
from kernelmut.matrix.repair import Repair
from kernelmut.mutation.edit import Edit
from kernelmut.output.reports.record import Report
from kernelmut.output.tests.hidden_tests import HiddenTests
from kernelmut.output.tests.pytest_suite import PytestSuite
from kernelmut.output.tests.pytest_survivors import AddedTests
from kernelmut.workflows.census.replay import Replay
from kernelmut.workflows.census.run import RunReport
from kernelmut.workflows.check.results import CheckResult, Failure, Finding, Verdict
from kernelmut.workflows.check.saved_failure import FailureReplay
from kernelmut.workflows.doctor import Diagnosis
from kernelmut.workflows.pytest_audit.results import EditResult, PytestAudit

__all__ = [
    "AddedTests",
    "AuditResult",
    "CalibrationResult",
    "CheatsResult",
    "CheckResult",
    "Diagnosis",
    "Difference",
    "Edit",
    "EditResult",
    "Failure",
    "FailureReplay",
    "Finding",
    "HiddenTests",
    "InferredSchema",
    "LadderResult",
    "League",
    "MatrixSummary",
    "MutantDetails",
    "PytestAudit",
    "PytestSuite",
    "RefereeResult",
    "Repair",
    "Replay",
    "Report",
    "RunReport",
    "RunResult",
    "Score",
    "Synthesis",
    "ToleranceResult",
    "Verdict",
]
