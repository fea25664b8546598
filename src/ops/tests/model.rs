//! The rules of a history, written as plainly as possible and sharing no code with the engine.

use crate::model::time::DAY;
use crate::model::{HardDeletes, Micros, Rules, Strategy};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub id: i64,
    pub status: Option<String>,
    /// A column that only some extracts have.
    pub tier: Option<i64>,
    pub updated_at: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub id: i64,
    pub start: Micros,
    pub end: Option<Micros>,
    pub updated_at: Micros,
    pub is_deleted: bool,
    pub row: Row,
    pub scd_id: String,
}

fn id_of(before: &str, start: Micros) -> String {
    use md5::Digest;
    let time = chrono::DateTime::from_timestamp_micros(start).unwrap().format("%Y-%m-%d %H:%M:%S%.6f").to_string();
    let text = format!("{before}|{}", time.trim_end_matches('0').trim_end_matches('.'));
    md5::Md5::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Applies a full extract to versions that are in order of key and start.
pub fn apply(table: &mut Vec<Version>, rules: &Rules, rows: &[Row], now: Micros) {
    for row in rows {
        let last = table.iter().rposition(|version| version.id == row.id);
        let effective = if rules.updated_at.is_some() { row.updated_at } else { now };
        if let Some(open) = last.map(|last| &table[last]).filter(|last| last.end.is_none() && !last.is_deleted) {
            let has_changed = match rules.strategy {
                Strategy::Timestamp if open.updated_at > open.start => effective != open.updated_at,
                Strategy::Timestamp => effective > open.updated_at,
                Strategy::Check => open.row != *row,
            };
            if !has_changed {
                continue;
            }
        }
        let earliest = last.map_or(Micros::MIN, |last| table[last].end.unwrap_or(table[last].start + 1));
        let wanted = if effective > now + 2 * DAY { now } else { effective };
        let start = [wanted, now, earliest].into_iter().find(|time| *time >= earliest).unwrap();
        if let Some(last) = last {
            table[last].end.get_or_insert(start);
        }
        let scd_id = id_of(&row.id.to_string(), start);
        table.push(Version {
            id: row.id,
            start,
            end: None,
            updated_at: effective,
            is_deleted: false,
            row: row.clone(),
            scd_id,
        });
    }
    for index in 0..table.len() {
        let version = table[index].clone();
        let is_absent = version.end.is_none() && !version.is_deleted && rows.iter().all(|row| row.id != version.id);
        if is_absent && rules.hard_deletes != HardDeletes::Ignore {
            let end = now.max(version.start + 1);
            table[index].end = Some(end);
            if rules.hard_deletes == HardDeletes::NewRecord {
                table.push(Version {
                    start: end,
                    updated_at: end,
                    is_deleted: true,
                    scd_id: id_of(&version.scd_id, end),
                    ..version
                });
            }
        }
    }
    table.sort();
}
