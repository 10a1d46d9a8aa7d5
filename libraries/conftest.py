"""Prints what each test measured, on stock and with the package."""


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("measured")
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if report.user_properties:
            measured = "; ".join(f"{name}: {value}" for name, value in report.user_properties)
            terminalreporter.line(f"{report.head_line.partition('[')[2][:-1] or report.head_line}  {measured}")
