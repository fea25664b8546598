//! A config value that is a column's name or a SQL expression, compiled to run on batches.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef, TimestampMicrosecondType};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ExprSchema};
use datafusion::logical_expr::{Expr, ExprSchemable, Volatility};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::{self, Ident, visit_expressions_mut};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};

use super::dialect::coercion::{coerce, convert};
use super::dialect::types::{result_type, zoneless};
use super::dialect::{tokens, translate};
use super::models::column_in_dialect;
use super::planner::{Planner, physical};
use crate::model::{Dialect, Error, Micros, Result, SqlSettings, nearest, same_name, time};
use crate::values::column_notes::is_untyped;
use crate::values::{cast, types};

#[derive(Clone, Debug)]
pub struct Expression {
    /// A column's own spelling, or the SQL as it was written.
    pub name: String,
    pub data_type: DataType,
    /// What else decides its value: empty for a column, and under the default settings.
    pub settings: String,
    /// The columns that it reads.
    pub inputs: SchemaRef,
    /// Whether its value depends on when it runs, as that of `now()` does.
    pub reads_clock: bool,
    /// `None` for a plain column.
    program: Option<Arc<dyn PhysicalExpr>>,
}

impl Expression {
    /// A text that is exactly a column's name is that column, and is never parsed. `now()` is `now`.
    pub fn compile(text: &str, schema: &Schema, settings: &SqlSettings, now: Micros) -> Result<Self> {
        match find(schema, text) {
            Some(column) => Self::column(schema, column),
            None => Self::from_ast(text, parse(text, schema, settings, Parser::parse_expr)?, schema, settings, now),
        }
    }

    /// Compiles an `ORDER BY` list. NULLs come last unless it says otherwise, so `desc` prefers rows that have a value.
    pub fn compile_order(
        text: &str,
        schema: &Schema,
        settings: &SqlSettings,
        now: Micros,
    ) -> Result<Vec<(Self, SortOptions)>> {
        let order = |descending, nulls_first| SortOptions { descending, nulls_first };
        let (name, direction) = text.trim().rsplit_once(' ').unwrap_or_default();
        let directed = ["asc", "desc"].iter().position(|word| same_name(word, direction)).zip(find(schema, name));
        if let Some((direction, column)) = find(schema, text).map(|column| (0, column)).or(directed) {
            return Ok(vec![(Self::column(schema, column)?, order(direction == 1, false))]);
        }
        let terms = parse(text, schema, settings, |parser| parser.parse_comma_separated(Parser::parse_order_by_expr))?;
        let compile = |term: ast::OrderByExpr| {
            let options = order(term.options.asc == Some(false), term.options.nulls_first == Some(true));
            Ok((Self::from_ast(&term.expr.to_string(), term.expr, schema, settings, now)?, options))
        };
        terms.into_iter().map(compile).collect()
    }

    pub fn column(schema: &Schema, column: usize) -> Result<Self> {
        let field = schema.field(column);
        let inputs = Arc::new(schema.project(&[column])?);
        Ok(Self {
            name: field.name().clone(),
            data_type: field.data_type().clone(),
            settings: String::new(),
            inputs,
            reads_clock: false,
            program: None,
        })
    }

    fn from_ast(text: &str, mut ast: ast::Expr, schema: &Schema, settings: &SqlSettings, now: Micros) -> Result<Self> {
        let invalid = |error: Error| {
            let cause = error.message.trim_start_matches("the SQL is not valid: ");
            Error { hint: error.hint.clone(), ..Error::config(format!("the SQL `{text}` is not valid: {cause}")) }
        };
        let translation = translate(&mut ast, settings).map_err(invalid)?;
        let mut columns = Vec::new();
        let unknown = visit_expressions_mut(&mut ast, |node| {
            let is_path = matches!(node, ast::Expr::CompoundIdentifier(_));
            let name = match node {
                ast::Expr::Identifier(name) => name,
                ast::Expr::CompoundIdentifier(path) => &mut path[0],
                _ => return ControlFlow::Continue(()),
            };
            let Some(column) = find(schema, &name.value) else {
                return ControlFlow::Break(no_column(&name.value, schema));
            };
            // A column that has only been NULL has every field that may yet come.
            if is_path && is_untyped(schema.field(column)) {
                *node = ast::Expr::value(ast::Value::Null);
                return ControlFlow::Continue(());
            }
            *name = Ident::with_quote('"', schema.field(column).name());
            columns.push(column);
            ControlFlow::Continue(())
        });
        if let ControlFlow::Break(error) = unknown {
            return Err(error);
        }
        columns.sort_unstable();
        columns.dedup();
        if let (ast::Expr::Identifier(_), [column]) = (&ast, columns.as_slice()) {
            return Self::column(schema, *column);
        }
        let inputs = Arc::new(schema.project(&columns)?);
        let plan = || -> Result<_> {
            let schema = Arc::new(DFSchema::try_from(inputs.clone())?);
            let logical = Planner::for_config(&translation).expression(ast, &schema)?;
            let reads_clock = logical.exists(|node| {
                let is_clock = |call: &datafusion::logical_expr::expr::ScalarFunction| {
                    call.args.is_empty() && call.func.signature().volatility != Volatility::Immutable
                };
                Ok(matches!(node, Expr::ScalarFunction(call) if is_clock(call)))
            })?;
            let program = physical(in_dialect(logical, &schema, settings.dialect)?, &schema, now)?;
            Ok((program.data_type(&inputs)?, reads_clock, program))
        };
        let (data_type, reads_clock, program) = plan().map_err(invalid)?;
        Ok(Self {
            name: text.to_owned(),
            data_type: types::as_stored(&data_type)?,
            settings: if settings.is_default() { String::new() } else { serde_json::json!(settings).to_string() },
            inputs,
            reads_clock,
            program: Some(program),
        })
    }

    pub fn is_column(&self) -> bool {
        self.program.is_none()
    }

    /// Finds its inputs in `batch` by name, and takes a missing one as NULL. A time without a zone in the result is left without one.
    pub fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let input = |field: &FieldRef| {
            batch
                .column_by_name(field.name())
                // Writers that quote every field write NULL as `""`, which only a type would show.
                .filter(|_| self.is_column() || !is_untyped(field))
                .cloned()
                .unwrap_or_else(|| new_null_array(field.data_type(), batch.num_rows()))
        };
        let Some(program) = &self.program else { return Ok(input(&self.inputs.fields()[0])) };
        let columns = self.inputs.fields().iter().map(input).collect();
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        let inputs = RecordBatch::try_new_with_options(self.inputs.clone(), columns, &options)?;
        let failed = |cause: String| {
            Error::refused(format!("the SQL `{}` failed: {cause}", self.name))
                .hint("nothing was written; change the expression so that it holds for every row")
        };
        let values = program.evaluate(&inputs).and_then(|values| values.into_array(batch.num_rows()));
        let values = values.map_err(|error| match Error::wrapped_in(&error) {
            Some(ours) => ours.within(format_args!("`{}`", self.name)),
            None => failed(error.strip_backtrace()),
        })?;
        cast::lossless(&values, &self.data_type, chrono_tz::UTC)
            .map_err(|cast_error| failed(format!("`{}` cannot be stored", cast_error.value)))
    }
}

fn in_dialect(expr: Expr, schema: &DFSchema, dialect: Dialect) -> Result<Expr> {
    if dialect == Dialect::Datafusion {
        return Ok(expr);
    }
    let presented = expr.transform_up(|node| match node.try_as_col().map(|column| schema.field_from_column(column)) {
        Some(field) => Ok(Transformed::yes(column_in_dialect(node.clone(), field?, None, dialect))),
        None => Ok(Transformed::no(node)),
    });
    let expr = coerce(presented?.data, schema, dialect)?;
    // A table's instants were shown as the clocks of UTC show them, whatever the zone of its source.
    let reads_instants = schema.fields().iter().any(|field| *field.data_type() == types::instant());
    let to = match expr.get_type(schema)? {
        found if found == zoneless() && reads_instants => types::instant(),
        found => result_type(&found, dialect)?,
    };
    convert(expr, &to, schema, dialect)
}

fn find(schema: &Schema, name: &str) -> Option<usize> {
    types::find_field(schema.fields(), name)
}

/// The refusal of an extract that lacks a column which the config names.
pub fn no_column(name: &str, schema: &Schema) -> Error {
    let names = || schema.fields().iter().map(|field| field.name().as_str());
    let fix = match nearest(name, names()) {
        _ if same_name(name, "all") => "to check every column, write `check_cols: all`, without brackets".to_owned(),
        Some(nearest) => {
            format!("did you mean `{nearest}`? If the column was renamed, list its other name under `aliases`")
        }
        None => "correct the config or, if the column was renamed, list its other name under `aliases`".to_owned(),
    };
    Error::refused(format!("there is no column `{name}`"))
        .details([format!("the columns are: {}", itertools::join(names().take(40), ", "))])
        .hint(format_args!("nothing was written; {fix}"))
}

fn parse<T>(
    text: &str,
    schema: &Schema,
    settings: &SqlSettings,
    part: impl Fn(&mut Parser<'static>) -> Result<T, ParserError>,
) -> Result<T> {
    let parsed = tokens::parse(text, settings.dialect, part);
    parsed.map_err(|error| match text.chars().all(|c| c.is_alphanumeric() || " _".contains(c)) {
        true => no_column(text, schema),
        false => Error::config(format!(
            "`{text}` is neither a column nor valid SQL: {}",
            error.message.trim_start_matches("the SQL does not parse: ")
        )),
    })
}

/// The value of a date, a time, or SQL that gives one, such as `to_date('9999-12-31')`.
pub fn constant_time(sql: &str) -> Result<Micros> {
    if let Some(time) = time::parse(sql) {
        return Ok(time);
    }
    let invalid =
        || Error::config(format!("`{sql}` is not a fixed date or time")).hint("write one such as `9999-12-31`");
    let nothing = Schema::empty();
    // Warehouses name these conversions in many ways, and DataFusion's own end in the year 2262.
    let conversion = regex::Regex::new(
        r"(?i)^\s*(?:to_)?(?:date|datetime|timestamp)(?:_\w+)?\s*\(\s*'([^']+)'\s*(?:,\s*'y[^']*'\s*)?\)\s*$",
    );
    if let Some(time) = conversion.map_err(Error::internal)?.captures(sql).and_then(|call| time::parse(&call[1])) {
        return Ok(time);
    }
    // A fixed time is the same in any dialect that can read it.
    let dialects = [Dialect::Datafusion, Dialect::Bigquery, Dialect::Snowflake, Dialect::Postgres, Dialect::Spark];
    let compiled =
        dialects.into_iter().find_map(|dialect| Expression::compile(sql, &nothing, &SqlSettings::of(dialect), 0).ok());
    let expression = compiled.filter(|found| !found.reads_clock).ok_or_else(invalid)?;
    let one_row = RecordBatch::try_new_with_options(
        Arc::new(nothing),
        vec![],
        &RecordBatchOptions::new().with_row_count(Some(1)),
    )?;

    let values = expression.evaluate(&one_row).map_err(|_| invalid())?;
    let values = cast::lossless(&values, &types::instant(), chrono_tz::UTC).map_err(|_| invalid())?;
    values.as_primitive::<TimestampMicrosecondType>().iter().next().flatten().ok_or_else(invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_of_the_last_day_agree() {
        let spellings = [
            "'9999-12-31'",
            "to_date('9999-12-31')",
            "date('9999-12-31')",
            "cast('9999-12-31' as timestamp)",
            "'9999-12-31 00:00:00'::timestamp",
            "timestamp '9999-12-31'",
            "to_timestamp('9999-12-31')",
            "date(9999, 12, 31)",
            "'9999-12-31'::timestamp_ntz",
            "to_date('9999-12-31', 'YYYY-MM-DD')",
        ];
        for sql in spellings {
            assert_eq!(constant_time(sql).ok(), time::parse("9999-12-31"), "{sql}");
        }
        assert!(constant_time("now()").is_err() && constant_time("tomorrow").is_err());
    }
}
