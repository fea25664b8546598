//! AWS DMS: load files and change files, read as one log whose column `op` holds `I`, `U` or `D`.

use crate::extract::part::Part;
use crate::extract::read_context::ReadContext;
use crate::model::same_name;
use crate::storage::Object;

const OPERATION: &str = "op";

pub fn is_load(file: &Object) -> bool {
    is_load_name(file.place.name())
}

fn is_load_name(path: &str) -> bool {
    path.rsplit('/').next().is_some_and(|name| name.starts_with("LOAD"))
}

/// Adds the leading column to the declared `names` of a file without a header, if its `width` shows that it has it.
pub fn name_the_operation(names: &mut Vec<String>, path: &str, width: Option<usize>) {
    names.retain(|name| !same_name(name, OPERATION));
    if !is_load_name(path) || width == Some(names.len() + 1) {
        names.insert(0, OPERATION.to_owned());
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
