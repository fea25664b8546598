//! The dialects' functions and operators, as the files under `functions/` define them.
//!
//! ```text
//! left(s text, n int) in postgres duckdb = left(s, n)
//! iff(c, a, b) in snowflake := case when c then a else b end
//! ```
//!
//! With `=`, the definition is chosen by its parameters' [`Kind`]s, and the arguments are computed first. With `:=`, the
//! body takes the call's place, so it can be lazy, read the clock, or aggregate. A last parameter with `...` takes any
//! number of arguments. `spark` includes `databricks`, and `all` is every warehouse and `common`.
//!
//! A body is DataFusion's SQL, in which `_name` is a primitive and `own.name` is the dialect's own function. Names that
//! start with `lakesnap_` are no warehouse's.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::{LazyLock, OnceLock};

use datafusion::sql::sqlparser::ast::{Expr, Value, visit_expressions_mut};
use datafusion::sql::sqlparser::parser::Parser;
use itertools::Itertools;

use super::parameters::Kind;
use super::tokens;
use crate::model::{Dialect, Error, Result};

const FILES: [&str; 6] = [
    include_str!("functions/aggregates.txt"),
    include_str!("functions/conditions.txt"),
    include_str!("functions/nested.txt"),
    include_str!("functions/numbers.txt"),
    include_str!("functions/text.txt"),
    include_str!("functions/times.txt"),
];

pub struct Definition {
    names: Vec<String>,
    parameters: Vec<(String, Kind)>,
    is_variadic: bool,
    dialects: Vec<Dialect>,
    pub is_inline: bool,
    text: String,
    body: OnceLock<Result<Expr>>,
}

static DEFINITIONS: LazyLock<Vec<Definition>> = LazyLock::new(|| {
    let text = FILES.concat().replace("\n    ", " ");
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("--"));
    lines.map(|line| Definition::parse(line).unwrap_or_else(|| panic!("`{line}` is a valid definition"))).collect()
});

static BY_NAME: LazyLock<HashMap<&str, Vec<&Definition>>> = LazyLock::new(|| {
    let named = DEFINITIONS.iter().flat_map(|found| found.names.iter().map(move |name| (name.as_str(), found)));
    named.into_group_map()
});

/// The dialect's definitions of a name, in the order in which they are tried.
pub fn of(name: &str, dialect: Dialect) -> impl Iterator<Item = &'static Definition> {
    BY_NAME.get(name).into_iter().flatten().copied().filter(move |found| found.dialects.contains(&dialect))
}

pub fn names(dialect: Dialect) -> impl Iterator<Item = &'static str> {
    BY_NAME.keys().copied().filter(move |name| of(name, dialect).next().is_some())
}

pub fn is_in_some_dialect(name: &str) -> bool {
    BY_NAME.contains_key(name)
}

impl Definition {
    fn parse(line: &str) -> Option<Self> {
        let (names, rest) = line.split_once('(')?;
        let (parameters, rest) = rest.split_once(") in ")?;
        let (dialects, text) = rest.split_once("= ")?;
        let parameter = |written: &str| {
            let (name, kind) = written.split_once(' ').unwrap_or((written, "any"));
            Some((name.to_owned(), Kind::parse(kind)?))
        };
        let listed = parameters.trim_end_matches("...").split(", ").filter(|written| !written.is_empty());
        let (offered, excepted) =
            dialects.trim_end_matches(':').split_once(" but ").unwrap_or((dialects.trim_end_matches(':'), ""));
        let excepted = dialects_named(excepted)?;
        Some(Self {
            names: names.split(", ").map(str::to_owned).collect(),
            parameters: listed.map(parameter).collect::<Option<_>>()?,
            is_variadic: parameters.ends_with("..."),
            dialects: dialects_named(offered)?.into_iter().filter(|dialect| !excepted.contains(dialect)).collect(),
            is_inline: dialects.ends_with(':'),
            text: text.to_owned(),
            body: OnceLock::new(),
        })
    }

    pub fn takes(&self, count: usize) -> bool {
        count == self.parameters.len() || self.is_variadic && count > self.parameters.len()
    }

    pub fn kind(&self, position: usize) -> &Kind {
        &self.parameters[position.min(self.parameters.len() - 1)].1
    }

    /// Its parameters are the placeholders `0`, `1` and so on, and a variadic one is `1...`.
    pub fn body(&self) -> Result<Expr> {
        let parse = || {
            let mut body = tokens::parse(&self.text, Dialect::Datafusion, Parser::parse_expr)?;
            _ = visit_expressions_mut(&mut body, |node| {
                if let Expr::Identifier(name) = node
                    && let Some(position) = self.parameters.iter().position(|(known, _)| *known == name.value)
                {
                    let dots = if self.is_variadic && position + 1 == self.parameters.len() { "..." } else { "" };
                    *node = Expr::value(Value::Placeholder(format!("{position}{dots}")));
                }
                ControlFlow::<()>::Continue(())
            });
            Ok(body)
        };
        self.body.get_or_init(|| parse().map_err(|error: Error| Error::internal(error.within(&self.text)))).clone()
    }
}

fn dialects_named(words: &str) -> Option<Vec<Dialect>> {
    use Dialect::{Bigquery, Common, Databricks, Duckdb, Postgres, Redshift, Snowflake, Spark};
    let named = |word| match word {
        "all" => Some(vec![Snowflake, Bigquery, Postgres, Redshift, Spark, Databricks, Duckdb, Common]),
        "spark" => Some(vec![Spark, Databricks]),
        _ => Some(vec![Dialect::named(word)?]),
    };
    words.split_whitespace().map(named).collect::<Option<Vec<_>>>().map(|lists| lists.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_body_parses() {
        assert!(DEFINITIONS.len() > 300);
        DEFINITIONS.iter().for_each(|definition| _ = definition.body().unwrap());
    }
}
