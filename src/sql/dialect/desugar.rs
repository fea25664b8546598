//! Writing operators and special syntax as calls, and refusing the syntax that has no definition.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, BinaryOperator, CaseWhen, CastKind, CeilFloorKind, DateTimeField, Expr, Function,
    FunctionArgumentClause, FunctionArguments, JsonPathElem, Subscript, TrimWhereField, UnaryOperator, Value,
    VisitorMut, helpers::attached_token::AttachedToken,
};
use datafusion::sql::sqlparser::parser::Parser;
use itertools::Itertools;

use super::translate::rewrite;
use super::{
    arguments_of, call, clauses, date_parts, definitions, differs, literal_text, name_of, number, string, take, tokens,
};
use crate::model::{Dialect, Error, Result, SqlSettings, counted, normal_name, same_name};

/// How many times the project's functions may be put in the place of their calls, which ends those that call themselves.
const MAX_NESTED_CALLS: usize = 16;

pub struct Desugar<'a> {
    settings: &'a SqlSettings,
    dialect: Dialect,
}

impl<'a> Desugar<'a> {
    pub fn new(settings: &'a SqlSettings) -> Self {
        Self { settings, dialect: settings.dialect }
    }
}

fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

impl VisitorMut for Desugar<'_> {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<Error> {
        flow(clauses::check_query(query, self.dialect))
    }

    fn pre_visit_table_factor(&mut self, factor: &mut ast::TableFactor) -> ControlFlow<Error> {
        flow(clauses::check_table(factor, self.dialect))
    }

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        flow(clauses::before_expressions(select, self.dialect))
    }

    fn post_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Error> {
        flow(clauses::after_expressions(select, self.dialect))
    }

    fn pre_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Error> {
        flow(self.expand_function(node, 0))?;
        clauses::regroup_distinct_from(node);
        if self.dialect == Dialect::Datafusion {
            return ControlFlow::Continue(());
        }
        flow(self.desugar(node))
    }
}

impl Desugar<'_> {
    /// Replaces a call of one of the project's `functions`.
    fn expand_function(&self, node: &mut Expr, depth: usize) -> Result<()> {
        let Expr::Function(written) = node else { return Ok(()) };
        let name = name_of(written);
        let Some(function) = self.settings.functions.get(&normal_name(name.rsplit('.').next().unwrap_or_default()))
        else {
            return Ok(());
        };
        let arguments = arguments_of(written).into_iter().map(take).collect_vec();
        if arguments.len() != function.arguments.len() {
            let wanted = counted(function.arguments.len(), "argument");
            return Err(Error::config(format!(
                "`{name}` is defined with {wanted}, and called with {}",
                arguments.len()
            )));
        }
        if depth == MAX_NESTED_CALLS {
            return Err(Error::config(format!(
                "`{name}` calls itself, or other functions more than {MAX_NESTED_CALLS} deep"
            )));
        }
        let body = tokens::parse(&function.expression, self.dialect, Parser::parse_expr);
        let mut body = body.map_err(|error| error.within(format_args!("function `{name}`")))?;
        rewrite(&mut body, |inner| self.expand_function(inner, depth + 1))?;
        let argument = |name: &ast::Ident| {
            let position = function.arguments.iter().position(|known| same_name(known, &name.value))?;
            Some(Expr::Nested(Box::new(arguments[position].clone())))
        };
        rewrite(&mut body, |inner| {
            let replaced = match inner {
                Expr::Identifier(name) => argument(name),
                Expr::CompoundIdentifier(path) => argument(&path[0]).map(|root| {
                    let access_chain = path[1..].iter().map(|field| AccessExpr::Dot(Expr::Identifier(field.clone())));
                    Expr::CompoundFieldAccess { root: Box::new(root), access_chain: access_chain.collect() }
                }),
                _ => None,
            };
            replaced.into_iter().for_each(|replaced| *inner = replaced);
            Ok(())
        })?;
        *node = Expr::Nested(Box::new(body));
        Ok(())
    }

    fn refusal(&self, node: &Expr) -> Error {
        let text = node.to_string();
        differs(self.dialect, format!("`{}`", console::truncate_str(&text, 80, "...")))
    }

    fn desugar(&self, node: &mut Expr) -> Result<()> {
        while let Expr::Nested(inner) = node {
            *node = take(inner);
            self.expand_function(node, 0)?;
            clauses::regroup_distinct_from(node);
        }
        let dialect = self.dialect;
        let not_if = |negated, condition| match negated {
            true => Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(condition) },
            false => condition,
        };
        let is_ilike = matches!(node, Expr::ILike { .. });
        let is_ceil = matches!(node, Expr::Ceil { .. });
        *node = match node {
            Expr::Value(literal) => match &literal.value {
                Value::Number(digits, _) if dialect == Dialect::Common && digits.contains(['e', 'E']) => {
                    return Err(self.refusal(node));
                }
                Value::Number(digits, false) => number_literal(digits, dialect),
                Value::SingleQuotedString(_) | Value::Boolean(_) | Value::Null => return Ok(()),
                _ => return Err(self.refusal(node)),
            },
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => match &**expr {
                Expr::Value(literal) if matches!(literal.value, Value::Number(_, false)) => {
                    number_literal(&format!("-{literal}"), dialect)
                }
                // A sign binds tighter than `^`.
                Expr::BinaryOp { left, op, right } if op.to_string() == "^" => {
                    call("^", [Expr::UnaryOp { op: UnaryOperator::Minus, expr: left.clone() }, *right.clone()])
                }
                _ => call("-", [take(expr)]),
            },
            Expr::UnaryOp { op: UnaryOperator::Plus, expr } => call("+", [take(expr)]),
            Expr::BinaryOp { left, op, right } => {
                use BinaryOperator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
                let name = op.to_string().to_lowercase();
                match op {
                    And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq => return Ok(()),
                    BinaryOperator::Spaceship => Expr::IsNotDistinctFrom(left.clone(), right.clone()),
                    _ => not_if(name.starts_with("!~"), call(name.trim_start_matches('!'), [take(left), take(right)])),
                }
            }
            Expr::Like { negated, any, expr, pattern, escape_char }
            | Expr::ILike { negated, any, expr, pattern, escape_char } => {
                let escape = escape_char.clone().map(Expr::Value);
                let patterns = match take(pattern) {
                    Expr::Tuple(patterns) if *any => patterns,
                    pattern => vec![pattern],
                };
                let name = if is_ilike { "ilike" } else { "like" };
                let each = patterns
                    .into_iter()
                    .map(|pattern| call(name, [*expr.clone(), pattern].into_iter().chain(escape.clone())));
                let each = each.map(|matches| not_if(*negated, matches));
                each.reduce(|a, b| binary(a, BinaryOperator::Or, b)).unwrap_or(Expr::value(Value::Boolean(false)))
            }
            Expr::RLike { negated, expr, pattern, .. } => not_if(*negated, call("rlike", [take(expr), take(pattern)])),
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } if matches!(**right, Expr::Array(_)) => {
                let Expr::Array(array) = take(right) else { return Ok(()) };
                Expr::InList { expr: left.clone(), list: array.elem, negated: false }
            }
            Expr::Cast { kind, expr, data_type, array: false, format: None } => {
                let name = if matches!(kind, CastKind::TryCast | CastKind::SafeCast) { "try_cast" } else { "cast" };
                call(name, [take(expr), string(data_type.to_string())])
            }
            Expr::TypedString(typed) => {
                call("cast", [Expr::Value(typed.value.clone()), string(typed.data_type.to_string())])
            }
            Expr::AtTimeZone { timestamp, time_zone } => call("timezone", [take(time_zone), take(timestamp)]),
            Expr::Extract { field, expr, .. } => {
                call("extract", [string(field.to_string().trim_matches('\'')), take(expr)])
            }
            Expr::Ceil { expr, field } | Expr::Floor { expr, field }
                if *field == CeilFloorKind::DateTimeField(DateTimeField::NoDateTime) =>
            {
                call(if is_ceil { "ceil" } else { "floor" }, [take(expr)])
            }
            Expr::Position { expr, r#in } => call("position", [take(expr), take(r#in)]),
            Expr::Substring { expr, substring_from, substring_for, .. } => {
                let start = substring_from.take().map_or(number(1), |start| *start);
                call("substring", [take(expr), start].into_iter().chain(substring_for.take().map(|length| *length)))
            }
            Expr::Trim { trim_where, trim_what, expr, trim_characters } => {
                let name = match (trim_where, &trim_what) {
                    (Some(TrimWhereField::Leading), Some(_)) => "trim leading",
                    (Some(TrimWhereField::Trailing), Some(_)) => "trim trailing",
                    (_, Some(_)) => "trim both",
                    (Some(TrimWhereField::Leading), None) => "ltrim",
                    (Some(TrimWhereField::Trailing), None) => "rtrim",
                    (_, None) => "trim",
                };
                let characters = trim_characters.take().into_iter().flatten().chain(trim_what.take().map(|what| *what));
                call(name, [take(expr)].into_iter().chain(characters))
            }
            Expr::Case { operand, conditions, .. } => {
                for (case, operand) in conditions.iter_mut().zip(operand.take().iter().cycle()) {
                    case.condition = binary(*operand.clone(), BinaryOperator::Eq, take(&mut case.condition));
                }
                return Ok(());
            }
            Expr::Interval(interval) => return self.interval(interval.clone(), node),
            Expr::Array(array) if !array.elem.is_empty() => call("array", std::mem::take(&mut array.elem)),
            Expr::JsonAccess { value, path } => path.path.iter().fold(take(value), |value, step| match step {
                JsonPathElem::Dot { key, .. } => call(":", [value, string(key)]),
                JsonPathElem::Bracket { key } | JsonPathElem::ColonBracket { key } => call(":", [value, key.clone()]),
            }),
            Expr::CompoundFieldAccess { root, access_chain } => {
                let accessed = access_chain.iter().try_fold(*root.clone(), access);
                accessed.ok_or_else(|| self.refusal(node))?
            }
            Expr::Function(function) => match self.function(function)? {
                Some(replaced) => replaced,
                None => return Ok(()),
            },
            Expr::Identifier(name) if name.quote_style.is_none() && is_clock(&name.value, dialect) => {
                call(&name.value, [])
            }
            Expr::UnaryOp { op: UnaryOperator::Not, .. }
            | Expr::Identifier(_)
            | Expr::CompoundIdentifier(_)
            | Expr::IsFalse(_)
            | Expr::IsNotFalse(_)
            | Expr::IsTrue(_)
            | Expr::IsNotTrue(_)
            | Expr::IsNull(_)
            | Expr::IsNotNull(_)
            | Expr::IsDistinctFrom(..)
            | Expr::IsNotDistinctFrom(..)
            | Expr::InList { .. }
            | Expr::InSubquery { .. }
            | Expr::Between { .. }
            | Expr::Exists { .. }
            | Expr::Subquery(_)
            | Expr::GroupingSets(_)
            | Expr::Cube(_)
            | Expr::Rollup(_) => return Ok(()),
            _ => return Err(self.refusal(node)),
        };
        Ok(())
    }

    fn interval(&self, mut interval: ast::Interval, node: &mut Expr) -> Result<()> {
        let unit = interval.leading_field.take().map(|unit| unit.to_string().to_lowercase());
        let count = take(&mut interval.value);
        let has_more = interval.last_field.is_some() || interval.leading_precision.is_some();
        let mut literal = |text: String| {
            *interval.value = string(text);
            Expr::Interval(interval.clone())
        };
        *node = match (literal_text(&count), unit.as_deref()) {
            _ if has_more => return Err(self.refusal(node)),
            (Some(count), Some("quarter")) if count.parse::<i32>().is_ok() => {
                literal(format!("{} month", 3 * count.parse::<i64>().unwrap_or(0)))
            }
            // Warehouses share out a fraction of a month or a day in their own ways.
            (Some(text), _) if text.contains('.') && !text.contains("sec") => return Err(self.refusal(node)),
            (Some(text), None) => literal(text.replace(',', " ")),
            (Some(count), Some(unit)) => literal(format!("{count} {unit}")),
            (None, Some(unit)) => {
                let one = literal(if unit == "quarter" { "3 month".to_owned() } else { format!("1 {unit}") });
                match count {
                    Expr::UnaryOp { op: UnaryOperator::Minus, expr }
                        if literal_text(&expr).is_some() && unit != "quarter" =>
                    {
                        literal(format!("-{expr} {unit}"))
                    }
                    count => call("interval", [count, one]),
                }
            }
            (None, None) => return Err(self.refusal(node)),
        };
        Ok(())
    }

    /// Quotes the parts of dates among a call's arguments. A call that is syntax in disguise is replaced.
    fn function(&self, function: &mut Function) -> Result<Option<Expr>> {
        let dialect = self.dialect;
        let name = name_of(function);
        if let FunctionArguments::List(list) = &mut function.args {
            for clause in std::mem::take(&mut list.clauses) {
                match clause {
                    FunctionArgumentClause::IgnoreOrRespectNulls(treatment) => {
                        function.null_treatment = Some(treatment)
                    }
                    FunctionArgumentClause::OrderBy(_) => list.clauses.push(clause),
                    _ => return Err(differs(dialect, format!("`{clause}` in a call of `{name}`"))),
                }
            }
        }
        clauses::settle_window(function, &name, dialect)?;
        let mut arguments = arguments_of(function);
        let count = arguments.len();
        for (position, argument) in arguments.iter_mut().enumerate() {
            let takes_part =
                definitions::of(&name, dialect).any(|found| found.takes(count) && found.kind(position).is_part());
            let word = takes_part.then(|| argument.to_string());
            if let Some(word) = word.filter(|word| date_parts::canonical(word, dialect).is_some()) {
                **argument = string(word);
            }
        }
        let is_decode =
            name == "decode" && (dialect.is_spark() || matches!(dialect, Dialect::Snowflake | Dialect::Redshift));
        let [subject, rest @ ..] = arguments.as_mut_slice() else { return Ok(None) };
        if !is_decode || count < 3 {
            return Ok(None);
        }
        let (pairs, otherwise) = rest.as_chunks_mut::<2>();
        let case = |[wanted, result]: &mut [&mut Expr; 2]| CaseWhen {
            condition: Expr::IsNotDistinctFrom(Box::new(subject.clone()), Box::new(take(wanted))),
            result: take(result),
        };
        let conditions = pairs.iter_mut().map(case).collect();
        Ok(Some(case_of(conditions, otherwise.first_mut().map(|last| take(last)))))
    }
}

pub fn case_of(conditions: Vec<CaseWhen>, otherwise: Option<Expr>) -> Expr {
    let [case_token, end_token] = [AttachedToken::empty(), AttachedToken::empty()];
    Expr::Case { case_token, end_token, operand: None, conditions, else_result: otherwise.map(Box::new) }
}

pub fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

/// The functions that are called without brackets.
fn is_clock(name: &str, dialect: Dialect) -> bool {
    let name = name.to_lowercase();
    ["current_date", "current_timestamp", "localtimestamp"].contains(&name.as_str())
        || name == "sysdate" && dialect == Dialect::Redshift
        || name == "current_datetime" && dialect == Dialect::Bigquery
}

fn number_literal(digits: &str, dialect: Dialect) -> Expr {
    let has_exponent = digits.contains(['e', 'E']);
    let is_exact = matches!(dialect, Dialect::Postgres | Dialect::Snowflake);
    match digits.parse::<bigdecimal::BigDecimal>() {
        _ if has_exponent && !is_exact && dialect != Dialect::Bigquery => {
            call("cast", [string(digits), string("double")])
        }
        Ok(value) if dialect == Dialect::Snowflake => number(value.normalized().to_plain_string()),
        Ok(value) if has_exponent && is_exact => call("cast", [number(value.to_plain_string()), string("numeric")]),
        _ => number(digits),
    }
}

/// One step of `a.b[1].c`.
fn access(value: Expr, step: &AccessExpr) -> Option<Expr> {
    Some(match (value, step.clone()) {
        (Expr::Identifier(first), AccessExpr::Dot(Expr::Identifier(field))) => {
            Expr::CompoundIdentifier(vec![first, field])
        }
        (Expr::CompoundIdentifier(path), AccessExpr::Dot(Expr::Identifier(field))) => {
            Expr::CompoundIdentifier([path, vec![field]].concat())
        }
        (value, AccessExpr::Dot(Expr::Identifier(field))) => call(".", [value, string(field.value)]),
        (value, AccessExpr::Subscript(Subscript::Index { index: Expr::Function(mut index) }))
            if ["offset", "ordinal", "safe_offset", "safe_ordinal"].contains(&name_of(&index).as_str()) =>
        {
            call(&format!("[{}]", name_of(&index)), [value, take(arguments_of(&mut index).pop()?)])
        }
        (value, AccessExpr::Subscript(Subscript::Index { index })) => call("[]", [value, index]),
        _ => return None,
    })
}
