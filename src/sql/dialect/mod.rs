//! SQL with a warehouse's values, or a refusal.
//!
//! A query is parsed with sqlparser's dialect for the warehouse, and then goes through four steps:
//!
//! 1. `desugar` writes operators and special syntax as calls, and `clauses` settles what a SELECT's names mean.
//! 2. `translate` replaces each call with its definition under `functions/`. What has none there is refused.
//! 3. DataFusion plans the result.
//! 4. `coercion` makes the warehouse's implicit casts, so that DataFusion has none left to make.
//!
//! The dialect `datafusion` passes through unchanged, apart from `corrections` and the project's own functions.

mod call;
mod clauses;
pub mod coercion;
mod corrections;
mod date_parts;
mod definitions;
mod desugar;
mod parameters;
pub mod tokens;
mod translate;
pub mod types;

use std::fmt::Display;

use datafusion::sql::sqlparser::ast::{Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList};
use datafusion::sql::sqlparser::ast::{FunctionArguments, Ident, ObjectName, Value};

pub use corrections::{Corrections, correct, keep_hours};
pub use translate::{Translation, translate};

use crate::model::{Dialect, Error};

const SET_DIALECT: &str = "set `dialect:` in the project file to the warehouse that the SQL was written for: `snowflake`, \
    `bigquery`, `postgres`, `redshift`, `spark`, `databricks`, `duckdb` or `datafusion`";

/// The refusal of SQL that the dialect lacks, whatever the data.
pub fn differs(dialect: Dialect, what: impl Display) -> Error {
    match dialect {
        Dialect::Common => Error::config(format!("{what} does not mean the same in every warehouse")).hint(SET_DIALECT),
        _ => Error::config(format!("{what} is not supported in the dialect `{dialect}`"))
            .hint("write it in another way, or export the model from the warehouse and give it an `external` location"),
    }
}

/// The refusal of a value for which the warehouse's result is not known.
pub fn unsure(dialect: Dialect, what: impl Display) -> Error {
    let Error { message, hint, .. } = differs(dialect, what);
    Error { hint, ..Error::refused(message) }
}

fn call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    Expr::Function(function(name, arguments))
}

fn function(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Function {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Function {
        name: ObjectName::from(vec![Ident::new(name)]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    }
}

/// In lower case, with the dots of a qualified one.
fn name_of(function: &Function) -> String {
    let parts = function.name.0.iter().filter_map(|part| part.as_ident());
    itertools::join(parts.map(|part| part.value.to_lowercase()), ".")
}

/// The arguments that are expressions.
fn arguments_of(function: &mut Function) -> Vec<&mut Expr> {
    let FunctionArguments::List(list) = &mut function.args else { return Vec::new() };
    let expressions = list.args.iter_mut().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => Some(expression),
        _ => None,
    });
    expressions.collect()
}

fn string(text: impl Into<String>) -> Expr {
    Expr::value(Value::SingleQuotedString(text.into()))
}

fn number(digits: impl Display) -> Expr {
    Expr::value(Value::Number(digits.to_string(), false))
}

/// The text of a string or of a number.
fn literal_text(expression: &Expr) -> Option<&str> {
    let Expr::Value(literal) = expression else { return None };
    match &literal.value {
        Value::SingleQuotedString(text) | Value::Number(text, _) => Some(text),
        _ => None,
    }
}

fn take(expression: &mut Expr) -> Expr {
    std::mem::replace(expression, Expr::value(Value::Null))
}
