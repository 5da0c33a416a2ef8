//! The chart in docs/performance.md.

/// One contender's rate on one workload.
pub struct Bar<'a> {
    pub workload: String,
    pub contender: &'a str,
    pub rows_per_s: f64,
}

const LEFT: f64 = 190.0;
const WIDTH: f64 = 480.0;
const TOP: usize = 40;
const LINE: usize = 20;
const GRID_STEP: f64 = 100_000.0;

/// The first bar of each workload is pgsqueal's.
pub fn svg(bars: &[Bar]) -> String {
    let steps = bars.iter().map(|bar| (bar.rows_per_s / GRID_STEP).ceil()).fold(1.0, f64::max);
    let length = |rate: f64| (rate / GRID_STEP / steps * WIDTH).round();
    let (mut shapes, mut y) = (Vec::new(), TOP);
    for group in bars.chunk_by(|a, b| a.workload == b.workload) {
        shapes.push(format!(r#"<text x="12" y="{}" font-weight="bold">{}</text>"#, y + 13, group[0].workload));
        for (turn, bar) in group.iter().enumerate() {
            let name = bar.contender.replace('&', "&amp;").replace('<', "&lt;");
            let (width, colour) = (length(bar.rows_per_s), if turn == 0 { "#1f6feb" } else { "#9aa4af" });
            shapes.push(format!(r#"<text x="{}" y="{}" text-anchor="end">{name}</text>"#, LEFT - 8.0, y + 13));
            shapes.push(format!(r#"<rect x="{LEFT}" y="{y}" width="{width}" height="16" fill="{colour}"/>"#));
            y += LINE;
        }
        y += LINE / 2;
    }
    let grid = (0..=steps as u32).map(|step| f64::from(step) * GRID_STEP).map(|rate| {
        let (x, thousands) = (LEFT + length(rate), rate / 1000.0);
        format!(
            r##"<path d="M{x} {TOP}V{y}" stroke="#d8dee4"/><text x="{x}" y="{}" text-anchor="middle">{thousands}</text>"##,
            y + 16
        )
    });
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="24" font-size="15">Draining a backlog, in thousands of rows a second</text>
{}
</svg>
"#,
        LEFT + WIDTH + 30.0,
        y + 28,
        grid.chain(shapes).collect::<Vec<_>>().join("\n")
    )
}
