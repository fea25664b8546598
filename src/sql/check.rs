//! What can be known of SQL without its tables: that it parses, and that its functions and types exist.

use std::ops::ControlFlow;

use datafusion::common::DFSchema;
use datafusion::sql::sqlparser::ast::{Expr, Value, visit_expressions};
use itertools::Itertools;

use super::dialect::{Translation, translate};
use super::names::one_query;
use super::planner::{Planner, function_names};
use crate::model::{Dialect, Error, Result, SqlSettings, nearest};

pub fn check(sql: &str, settings: &SqlSettings) -> Result<()> {
    let mut tree = one_query(sql, settings.dialect)?;
    let translation = translate(&mut tree, settings)?;
    if settings.dialect != Dialect::Datafusion {
        return Ok(());
    }
    let checked = visit_expressions(&tree, |node| {
        check_node(node, &translation).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    });
    checked.break_value().map_or(Ok(()), Err)
}

fn check_node(node: &Expr, translation: &Translation) -> Result<()> {
    match node {
        Expr::Function(function) => {
            let written = function.name.0.iter().filter_map(|part| part.as_ident()).map(|part| &part.value).join(".");
            let name = written.to_lowercase();
            if name == "unnest"
                || translation.function(&written).is_some()
                || function_names().any(|known| known == name)
            {
                return Ok(());
            }
            let near = nearest(&name, function_names()).map(|near| format!("did you mean `{near}`? If not, "));
            Err(Error::config(format!("the SQL is not valid: there is no function `{name}`")).hint(format_args!(
                "{}set `dialect:` in the project file, or define it there under `functions:`",
                near.unwrap_or_default()
            )))
        }
        Expr::Cast { .. } => {
            let mut of_null = node.clone();
            if let Expr::Cast { expr, .. } = &mut of_null {
                **expr = Expr::value(Value::Null);
            }
            Planner::for_config(translation).expression(of_null, &DFSchema::empty()).map(drop)
        }
        _ => Ok(()),
    }
}
