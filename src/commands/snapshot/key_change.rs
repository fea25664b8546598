//! Changes to the key, or to its types, that the stored history would contradict.

use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;

use crate::engine::{self, CompiledRules};
use crate::model::{Error, Result, Rules, normal_name};
use crate::storage::Scratch;
use crate::table::{Contents, Layout, open_each};
use crate::values::column_notes::is_untyped;
use crate::values::types::type_name;

pub fn differs(old: &Rules, new: &Rules) -> bool {
    !old.unique_key.iter().map(|part| normal_name(part)).eq(new.unique_key.iter().map(|part| normal_name(part)))
}

/// Whether stored values that become text may be spelt otherwise than the extracts spell them, as `1.50` for `1.5`.
fn is_respelt(old: &Field, new: &DataType) -> bool {
    let has_one_spelling = old.data_type().is_integer() || is_untyped(old);
    *new == DataType::Utf8View && old.data_type() != new && !has_one_spelling
}

/// A warning for each column whose stored values may be respelt.
pub fn respellings(snapshot: &str, old: &Schema, new: &Schema, can_rebuild: bool) -> impl Iterator<Item = String> {
    let advice = if can_rebuild { "; `lakesnap backfill --rebuild` reads them all as they were written" } else { "" };
    let is_affected =
        move |old: &&Field| new.field_with_name(old.name()).is_ok_and(|new| is_respelt(old, new.data_type()));
    old.fields().iter().map(AsRef::<Field>::as_ref).filter(is_affected).map(move |old| {
        format!(
            "snapshot `{snapshot}`: the stored values of `{}` become text, and one that the extracts spell otherwise \
             counts as changed{advice}",
            old.name()
        )
    })
}

/// Another key, or another type for it, must not make one key of two, or two of one.
pub fn check_history(
    stored: &Contents,
    compiled: &CompiledRules,
    stored_layout: &Layout,
    can_rebuild: bool,
    scratch: &Scratch,
) -> Result<()> {
    let inputs = compiled.key.iter().flat_map(|part| part.inputs.fields());
    let mut pairs = inputs.filter_map(|new| Some((stored.schema.field_with_name(new.name()).ok()?, new.data_type())));
    if let Some((old, _)) = pairs.find(|(old, new)| is_respelt(old, new)) {
        let name = old.name();
        let kind = type_name(old.data_type());
        return Err(Error::refused(format!(
            "the key column `{name}` is stored as {kind}, and as text it may not match the extracts"
        ))
        .hint(match can_rebuild {
            true => "nothing was written; `lakesnap backfill --rebuild` reads every extract again as it was written",
            false => "nothing was written; keep its type, or start a new table under another `alias`",
        }));
    }
    let files = open_each(&stored.files, |file| compiled.open(file, scratch))?;
    let problems = engine::audit(compiled, stored_layout, &files, scratch)?.problems();
    if problems.is_empty() {
        return Ok(());
    }
    let old = stored.state.rules.unique_key.join(", ");
    let new = compiled.key.iter().map(|part| &part.name).join(", ");
    Err(Error::refused(format!("the stored history contradicts the `unique_key` `{new}`")).details(problems).hint(
        format_args!("nothing was written; keep `{old}` and its type, or start a new table under another `alias`"),
    ))
}
