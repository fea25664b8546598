//! The types that dbt gives the columns of a seed, which are not those that an extract's would get.

use std::sync::LazyLock;

use arrow::array::AsArray;
use arrow::datatypes::Schema;
use regex::RegexSet;

use crate::context::Context;
use crate::extract::{self, Listed, Reading};
use crate::model::{ColumnSpec, Result, Source, same_name};

/// A column has the first type that all its values fit.
const TYPES: [(&str, &str); 6] = [
    ("bigint", r"^-?[0-9]{1,18}$"),
    ("double", r"^-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"),
    ("date", r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$"),
    ("timestamp", r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?(Z|[-+][0-9:]+)?$"),
    ("boolean", r"^(?i:true|false)$"),
    ("string", ""),
];

/// The seed, with a `data_type` for each column that `column_types` leaves out.
pub fn typed(seed: &Source, listed: &Listed, ctx: &Context) -> Result<Source> {
    static PATTERNS: LazyLock<RegexSet> =
        LazyLock::new(|| RegexSet::new(TYPES.map(|(_, pattern)| pattern)).expect("the patterns are valid"));
    let known = Schema::empty();
    let scratch = ctx.scratch();
    let texts =
        extract::open(seed, listed, &Reading { is_all_text: true, ..Reading::new(&known, &scratch, &ctx.observer) })?;
    let mut typed = seed.clone();
    for (column, field) in texts.schema().fields().iter().enumerate() {
        if seed.columns.iter().any(|declared| same_name(&declared.name, field.name())) {
            continue;
        }
        let mut fitting: Vec<_> = (0..TYPES.len()).collect();
        for part in 0..texts.parts().len() {
            for batch in texts.read(part, &[column], None)? {
                for text in batch?.column(0).as_string_view().iter().flatten() {
                    let matches = PATTERNS.matches(text.trim());
                    fitting.retain(|candidate| matches.matched(*candidate));
                }
            }
        }
        let data_type = fitting.first().map(|first| TYPES[*first].0.to_owned());
        typed.columns.push(ColumnSpec { name: field.name().clone(), data_type, ..ColumnSpec::default() });
    }
    Ok(typed)
}
