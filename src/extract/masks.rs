//! Making sure that a masked column does not get into a table under another name.

use itertools::Itertools;

use super::column_type::Found;
use super::read_context::ReadContext;
use crate::model::{Error, Result, nearest, normal_name};

/// Refuses an extract that lacks a masked column and has a new one that may be it. Gives the other absent ones whose masks
/// are new to the table.
pub fn check_absent(found: &[Found], context: &ReadContext) -> Result<Vec<String>> {
    let Some(stored) = context.reading.masks else { return Ok(Vec::new()) };
    let is_listed = |name: &str| context.names.get(name).is_some();
    let strangers =
        found.iter().map(|found| found.expected.name.as_str()).filter(|name| !is_listed(name)).collect_vec();
    let mut absent = Vec::new();
    for column in context.source.masked_columns() {
        let name = &column.name;
        let is_it = |found: &&Found| context.names.get(name).is_some_and(|expected| expected.key == found.expected.key);
        let found = found.iter().find(is_it);
        if found.is_some_and(|found| !found.is_only_listed) {
            continue;
        }
        let is_new = column.stored_mask(stored).is_none();
        let holds_name = |other: &&str| normal_name(other).contains(&normal_name(name));
        let alike = strangers.iter().copied().find(holds_name).or(nearest(name, strangers.iter().copied()));
        // JSON writers leave out NULLs, so there a column comes and goes without a cause.
        let has_gone = found.is_none() && !is_new && !context.reading.known.fields().is_empty();
        if let Some(other) = alike.or(strangers.first().copied().filter(|_| has_gone)) {
            return Err(Error::refused(format!("there is no column `{name}`, which has a `mask`, and `{other}` has none"))
                .hint(format_args!(
                    "nothing was written; if they are one, add `{other}` to the `aliases` of `{name}`; if not, list it under \
                     `columns` as an entry of its own"
                )));
        }
        absent.extend((found.is_none() && is_new).then(|| name.clone()));
    }
    Ok(absent)
}
