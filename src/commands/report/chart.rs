//! The geometry of the report's plots, in percent of the plot's width and height.

use itertools::Itertools;
use serde::Serialize;

use super::{grouped, moment};
use crate::table::{Applied, Counts};

/// Past this, a bar sums several extracts.
const MOST_BARS: usize = 200;
/// A few bars do not grow to fill the plot.
const WIDEST_BAR: f64 = 8.0;

#[derive(Default, Serialize)]
pub struct Chart {
    /// The values at the top, the middle and the bottom.
    ticks: [String; 3],
    /// The first and last times.
    ends: [String; 2],
    bars: Vec<Bar>,
    /// The points of a line, as SVG lists them.
    line: String,
    note: String,
}

#[derive(Serialize)]
struct Bar {
    x: f64,
    width: f64,
    label: String,
    /// The top and the height of the new, the changed and the deleted.
    blocks: [(f64, f64); 3],
}

impl Chart {
    /// The first extract is left out, since its load would dwarf every change after it.
    pub fn of_changes(applied: &[Applied]) -> Self {
        let Some((first, later)) = applied.split_first().filter(|(_, later)| !later.is_empty()) else {
            return Self::default();
        };
        let per_bar = later.len().div_ceil(MOST_BARS);
        let sum = |group: &[Applied]| {
            let mut total = Counts::default();
            group.iter().for_each(|entry| total += entry.counts);
            let times = [&group[0], &group[group.len() - 1]].map(|entry| moment(entry.as_of));
            (times.iter().dedup().join(" to "), [total.new, total.changed, total.deleted])
        };
        let groups = later.chunks(per_bar).map(sum).collect_vec();
        let top = round_up(groups.iter().map(|(_, counts)| counts.iter().sum()).max().unwrap_or(0));
        let slot = 100.0 / groups.len() as f64;
        let bar = |(position, (times, counts)): (usize, &(String, [u64; 3]))| {
            let mut y = 100.0;
            let width = (slot * 0.8).min(WIDEST_BAR);
            let blocks = counts.map(|count| {
                let height = 100.0 * count as f64 / top as f64;
                y -= height;
                (short(y), short(height))
            });
            let [new, changed, deleted] = counts.map(grouped);
            let label = format!("{times}: {new} new, {changed} changed, {deleted} deleted");
            Bar { x: short(slot * (position as f64 + 0.5) - width / 2.0), width: short(width), label, blocks }
        };
        let summed = if per_bar > 1 { format!(" Each bar sums {per_bar} extracts.") } else { String::new() };
        Self {
            bars: groups.iter().enumerate().map(bar).collect(),
            note: format!("After the first extract, which had {} new.{summed}", grouped(first.counts.new)),
            ..Self::framed(later, top)
        }
    }

    /// Steps, since a count holds until the next extract.
    pub fn of_live_keys(applied: &[Applied]) -> Self {
        let [first, .., last] = applied else { return Self::default() };
        let top = round_up(applied.iter().map(|entry| entry.counts.live).max().unwrap_or(0));
        let x = |entry: &Applied| 100.0 * (entry.as_of - first.as_of) as f64 / (last.as_of - first.as_of).max(1) as f64;
        let y = |entry: &Applied| 100.0 - 100.0 * entry.counts.live as f64 / top as f64;
        let points = applied.iter().tuple_windows().flat_map(|(a, b)| [(x(a), y(a)), (x(b), y(a)), (x(b), y(b))]);
        Self { line: points.map(|(x, y)| format!("{x:.2},{y:.2}")).dedup().join(" "), ..Self::framed(applied, top) }
    }

    fn framed(applied: &[Applied], top: u64) -> Self {
        let ends = [applied.first(), applied.last()].map(|entry| entry.map(|e| moment(e.as_of)).unwrap_or_default());
        Self { ticks: [top, top / 2, 0].map(grouped), ends, ..Self::default() }
    }
}

/// The next round number above `value` whose half is whole.
fn round_up(value: u64) -> u64 {
    let scale = 10u64.pow(value.max(1).ilog10());
    let round = [2, 3, 4, 6, 8, 10].into_iter().map(|digit| scale.saturating_mul(digit));
    let mut candidates = [scale / 5 * 6, scale / 5 * 8].into_iter().chain(round);
    candidates.find(|top| *top > value && top % 2 == 0).unwrap_or(value)
}

fn short(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}
