"""The HTML report: one file with its data, its script and Plotly, which draws the charts."""
