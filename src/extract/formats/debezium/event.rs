//! One Debezium event: its row, what was done to that, when, and where in the source's log.

use std::io::Write;

use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::schema::Kind;
use crate::model::{Micros, debezium, time};
use crate::values::text_format::{json_cell, json_members};

pub type Members<'a> = IndexMap<String, &'a RawValue>;

/// A tombstone has none.
pub fn members(value: &RawValue) -> Result<Members<'_>, &'static str> {
    match value.get() {
        "null" => Ok(Members::new()),
        text => json_members(text.as_bytes()).ok_or("expected an event, which is an object in `{}`"),
    }
}

pub struct Event<'a> {
    operation: String,
    time: Micros,
    /// Sorts as the source's log does. Empty if the event does not say, and for a row of a snapshot.
    position: String,
    row: Members<'a>,
    row_schema: Option<&'a Kind>,
}

impl<'a> Event<'a> {
    /// `None` for what changes no row: a tombstone, a heartbeat or a message.
    pub fn of(mut members: Members<'a>, schema: Option<&'a Kind>) -> Result<Option<Self>, &'static str> {
        let is_heartbeat = members.len() == 1 && members.contains_key("ts_ms");
        if members.is_empty() || is_heartbeat {
            return Ok(None);
        }
        let is_envelope = members.contains_key("op")
            && ["before", "after", "source"]
                .iter()
                .any(|name| members.get(*name).is_some_and(|value| value.get().starts_with('{')));
        let (about, row) = if is_envelope {
            let side = ["after", "before"].iter().find_map(|side| members.get(*side).filter(|row| row.get() != "null"));
            let row = side.map(|row| self::members(row)).transpose()?.unwrap_or_default();
            let source = members.get("source").map(|source| self::members(source)).transpose()?;
            members.extend(source.unwrap_or_default());
            (members, row)
        } else {
            let (added, row): (Members, Members) = members.into_iter().partition(|(name, _)| name.starts_with("__"));
            // A field of the source comes last, and so wins over the envelope's of the same name.
            let mut added: Vec<_> = added.into_iter().collect();
            added.sort_by_key(|(name, _)| name.starts_with("__source_"));
            let plain = |name: &str| name.strip_prefix("__source_").unwrap_or(&name[2..]).to_owned();
            (added.into_iter().map(|(name, value)| (plain(&name), value)).collect(), row)
        };
        let get = |name: &str| about.get(name).and_then(|value| json_cell(value));
        let operation = match (get("op"), get("deleted")) {
            (Some(operation), _) => operation.into_owned(),
            (None, Some(deleted)) => if deleted == "true" { "d" } else { "u" }.to_owned(),
            (None, None) => {
                return Err("an event has neither `op` nor `__op`; give the sink `add.fields=op,source.ts_ms`");
            }
        };
        if operation == "m" {
            return Ok(None);
        }
        let number = |name: &str| get(name)?.parse::<i64>().ok();
        let millis = number("ts_ms").map(|millis| millis.saturating_mul(1000));
        // The envelope has a `ts_us` of its own, which tells when the connector read the event.
        let micros = number("ts_us")
            .filter(|micros| millis.is_none_or(|millis| (0..1000).contains(&micros.saturating_sub(millis))));
        let time =
            micros.or(millis).ok_or("an event has no `source.ts_ms`; give the sink `add.fields=op,source.ts_ms`")?;
        let position = if operation == "r" { None } else { position(&get) };
        let row_schema = schema.map(Kind::of_row);
        Ok(Some(Self { operation, time, position: position.unwrap_or_default(), row, row_schema }))
    }

    /// As one JSON object. The error says which value cannot be decoded.
    pub fn write(&self, out: &mut Vec<u8>) -> Result<(), String> {
        let quoted = |out: &mut Vec<u8>, text: &str| _ = serde_json::to_writer(out, text);
        out.push(b'{');
        for (name, value) in &self.row {
            quoted(out, name);
            out.push(b':');
            let kind = self.row_schema.map_or(&Kind::Other, |schema| schema.field(name));
            kind.write(value, out).ok_or_else(|| format!("`{name}` is not what its schema says"))?;
            out.push(b',');
        }
        _ = write!(out, r#""{}":"{}Z","{}":"#, debezium::TIME, time::text(self.time), debezium::OPERATION);
        quoted(out, &self.operation);
        _ = write!(out, r#","{}":"#, debezium::POSITION);
        quoted(out, &self.position);
        out.push(b'}');
        Ok(())
    }
}

/// Numbers are padded, so that the text sorts as they do.
fn position<'a>(get: &impl Fn(&str) -> Option<std::borrow::Cow<'a, str>>) -> Option<String> {
    let number = |name: &str| get(name)?.parse::<u64>().ok();
    let postgres = || Some(format!("{:020}", number("lsn")?));
    let mysql = || {
        let file: u64 = get("file")?.rsplit('.').next()?.parse().ok()?;
        Some(format!("{file:010}:{:020}:{:010}", number("pos")?, number("row").unwrap_or(0)))
    };
    let sql_server = || {
        Some(format!("{}:{}:{:010}", get("commit_lsn")?, get("change_lsn")?, number("event_serial_no").unwrap_or(0)))
    };
    let oracle = || Some(format!("{:020}", number("scn")?));
    postgres().or_else(mysql).or_else(sql_server).or_else(oracle)
}
