//! AWS DMS: load files and change files, read as one log whose column `op` holds `I`, `U` or `D`.

use std::sync::Arc;

use crate::extract::column_names::Expected;
use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::same_name;
use crate::storage::Object;

const OPERATION: &str = "op";

pub fn is_load(file: &Object) -> bool {
    is_load_name(file.place.name())
}

/// A parallel load writes names such as `SEGMENT1_LOAD00000001.csv`.
pub fn is_load_name(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with("LOAD") || name.contains("_LOAD"))
}

/// Adds the leading column to the declared `names` of a file without a header, if its first `rows` show that it has it.
pub fn name_the_operation<'a>(names: &mut Vec<String>, path: &str, mut rows: impl Iterator<Item = &'a [String]>) {
    names.retain(|name| !same_name(name, OPERATION));
    if !is_load_name(path) || rows.all(|fields| fields.first().is_some_and(|first| first == "I")) {
        names.insert(0, OPERATION.to_owned());
    }
}

/// How many fields a row must have. A file from before a column was added lacks it, at the end.
///
/// A change file that lacks one in which the table has values has more likely lost another, and its fields have moved.
pub fn least_width(header: &[Arc<Expected>], path: &str) -> usize {
    match is_load_name(path) {
        true => 1,
        false => header.iter().rposition(|column| column.known.is_some()).map_or(1, |last| last + 1),
    }
}

/// Makes inserts of the rows that name no operation, and gives DMS's `Op` the same name as in files without a header.
pub fn complete(parts: &mut [Part], context: &ReadContext) {
    let operation = context.names.expected(OPERATION, 0);
    let columns = parts.iter_mut().flat_map(|part| &mut part.columns);
    columns
        .filter(|column| column.expected.key == operation.key)
        .for_each(|column| column.expected = operation.clone());
    context.fill(parts, OPERATION, Some("I"), 0);
}
