from kernelmut.reports.synthesis_view import synthesis_view as synthesis_view
