"""A workload's report as one self-contained HTML page."""

import base64
import io
from html import escape

from matplotlib.axes import Axes

from perfmodel.io.text import to_html
from perfmodel.model import Model
from perfmodel.plots import style
from perfmodel.plots.charts import time_shares
from perfmodel.plots.roofs import roofline
from perfmodel.workloads.summary import Report

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 94rem; margin: auto; padding: 1rem }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }}
th, td {{ padding: .25rem .55rem; border-bottom: 1px solid #ddd; white-space: nowrap }}
div {{ overflow-x: auto }}
img {{ width: 41rem; max-width: 100%; vertical-align: top }}
</style>
<h1>{title}</h1>
<p>Predicted times of the vendor library's default kernels, and what the best known ones save.</p>
<h2>Totals</h2>
<div>{totals}</div>
<ul>{notes}</ul>
{figures}
<h2>GEMMs</h2>
<div>{table}</div>
</html>
"""


def report_page(report: Report, title: str) -> str:
    figures = []
    covered = report.table.dropna(subset="pred_runtime_us")
    if len(covered):
        models = [Model(fitted) for fitted in report.models]
        ax = roofline(models, covered, color="gpu", ax=style.detached_axes())
        figures.append(_image(ax, "The GEMMs on the roofline"))
    for gpu, rows in covered.groupby("gpu", sort=False):
        figures.append(_image(time_shares(rows, ax=style.detached_axes()), f"Time on {gpu}"))
    return _PAGE.format(
        title=escape(title),
        totals=to_html(report.readable_totals()),
        notes="".join(f"<li>{escape(note)}</li>" for note in report.notes),
        figures="\n".join(figures),
        table=to_html(report.readable()),
    )


def _image(ax: Axes, description: str) -> str:
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=120)
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'
