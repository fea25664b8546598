//! Replacing each call and cast in a syntax tree with its definition in the dialect.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::logical_expr::ScalarUDF;
use datafusion::sql::sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments, Ident, ObjectName, Value,
    VisitMut, visit_expressions_mut,
};
use itertools::Itertools;

use super::call::Call;
use super::coercion::Coalesce;
use super::definitions::{self, Definition};
use super::desugar::Desugar;
use super::{arguments_of, differs, function, literal_text, name_of, take, types};
use crate::model::{Dialect, Error, Result, SqlSettings, counted, nearest};
use crate::sql::planner::is_aggregate_or_window;
use crate::sql::primitives::Primitive;
use crate::sql::primitives::cast::Mode;

/// The functions that a translated tree calls, by name.
pub struct Translation {
    pub dialect: Dialect,
    functions: HashMap<String, Arc<ScalarUDF>>,
}

/// Turns a statement or an expression into SQL to which DataFusion gives the warehouse's meaning.
pub fn translate(tree: &mut impl VisitMut, settings: &SqlSettings) -> Result<Translation> {
    let mut translation = Translation::new(settings.dialect);
    tree.visit(&mut Desugar::new(settings)).break_value().map_or(Ok(()), Err)?;
    rewrite(tree, |node| translation.node(node))?;
    Ok(translation)
}

/// Visits each expression after those within it, until one fails.
pub fn rewrite(tree: &mut impl VisitMut, mut change: impl FnMut(&mut Expr) -> Result<()>) -> Result<()> {
    let visited =
        visit_expressions_mut(tree, |node| change(node).map_or_else(ControlFlow::Break, ControlFlow::Continue));
    visited.break_value().map_or(Ok(()), Err)
}

impl Translation {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, functions: HashMap::new() }
    }

    pub fn function(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.functions.get(name).cloned()
    }

    fn apply(&mut self, applied: impl Into<ScalarUDF>, arguments: Vec<Expr>) -> Expr {
        let applied = applied.into();
        let name = ObjectName::from(vec![Ident::with_quote('"', applied.name())]);
        self.functions.insert(applied.name().to_owned(), Arc::new(applied));
        Expr::Function(Function { name, ..function("", arguments) })
    }

    fn node(&mut self, node: &mut Expr) -> Result<()> {
        let Expr::Function(written) = node else { return Ok(()) };
        let name = name_of(written);
        let is_own = name == "coalesce" || definitions::of(&name, self.dialect).next().is_some();
        if self.dialect != Dialect::Datafusion || is_own {
            *node = self.call(&name, written)?;
        }
        Ok(())
    }

    fn call(&mut self, name: &str, written: &mut Function) -> Result<Expr> {
        let dialect = self.dialect;
        let count = match &written.args {
            FunctionArguments::List(list) => list.args.len(),
            FunctionArguments::None => 0,
            FunctionArguments::Subquery(_) => return Err(differs(dialect, format!("`{name}` of a subquery"))),
        };
        if name == "count" && count == 1 {
            return Ok(Expr::Function(written.clone()));
        }
        let mut arguments = arguments_of(written).into_iter().map(take).collect_vec();
        if arguments.len() != count {
            return Err(differs(dialect, format!("`{name}` with a named argument or `*`")));
        }
        match (name, arguments.as_slice()) {
            ("coalesce", [_, ..]) => return Ok(self.apply(Coalesce::new(dialect), arguments)),
            ("cast" | "try_cast", [_, to, sizes @ ..]) => {
                let sizes = sizes.iter().map(Expr::to_string).join(",");
                let sizes = if sizes.is_empty() { sizes } else { format!("({sizes})") };
                let mode = if name == "cast" { Mode::Cast } else { Mode::Try };
                let target = types::target(&format!("{}{sizes}", literal_text(to).unwrap_or_default()), mode, dialect)?;
                arguments.truncate(1);
                return Ok(self.apply(Primitive::cast(target, dialect), arguments));
            }
            _ => {}
        }
        let Some(definition) = definitions::of(name, dialect).find(|found| found.takes(count)) else {
            return Err(unknown(name, count, dialect));
        };
        if definition.is_inline {
            return self.body(definition, &arguments, Some(written));
        }
        if has_clauses(written) {
            return Err(differs(dialect, format!("`{name}` as an aggregate or a window function")));
        }
        let is_literal = |argument: &&Expr| matches!(argument, Expr::Interval(_)) || literal_text(argument).is_some();
        let literals = arguments.iter().map(|argument| Some(argument).filter(is_literal).cloned()).collect();
        Ok(self.apply(Call::new(dialect, name, literals), arguments))
    }

    /// A definition's body with these arguments. Its aggregates and window functions get the clauses of `written`.
    pub fn body(&mut self, definition: &Definition, arguments: &[Expr], written: Option<&Function>) -> Result<Expr> {
        let mut body = definition.body()?;
        let mut is_aggregate = false;
        rewrite(&mut body, |node| {
            match node {
                Expr::Function(function) => {
                    spread(function, arguments);
                    let name = name_of(function);
                    let own = name.strip_prefix("own.");
                    // `avg` is defined with the dialect's own `sum`.
                    if let Some(written) = written.filter(|_| is_aggregate_or_window(own.unwrap_or(&name))) {
                        is_aggregate = true;
                        copy_clauses(written, function);
                    }
                    if let Some(own) = own {
                        *node = self.call(own, function)?;
                    } else if let Some(primitive) = Primitive::named(&name, self.dialect) {
                        *node = self.apply(primitive, arguments_of(function).into_iter().map(take).collect());
                    }
                }
                _ => placeholder(node)
                    .and_then(|name| name.parse::<usize>().ok())
                    .into_iter()
                    .for_each(|at| *node = arguments[at].clone()),
            }
            Ok(())
        })?;
        match written.filter(|written| has_clauses(written) && !is_aggregate) {
            Some(written) => Err(differs(self.dialect, format!("`{}` as an aggregate", name_of(written)))),
            None => Ok(body),
        }
    }
}

fn placeholder(node: &Expr) -> Option<&str> {
    let Expr::Value(value) = node else { return None };
    if let Value::Placeholder(name) = &value.value { Some(name) } else { None }
}

/// Puts the arguments that a variadic parameter stands for in its place, which is the last.
fn spread(function: &mut Function, arguments: &[Expr]) {
    let last =
        arguments_of(function).pop().and_then(|last| placeholder(last)?.strip_suffix("...")?.parse::<usize>().ok());
    if let (Some(first), FunctionArguments::List(list)) = (last, &mut function.args) {
        list.args.pop();
        list.args
            .extend(arguments[first..].iter().map(|more| FunctionArg::Unnamed(FunctionArgExpr::Expr(more.clone()))));
    }
}

fn has_clauses(function: &Function) -> bool {
    let in_list = matches!(&function.args, FunctionArguments::List(list) if list.duplicate_treatment.is_some() || !list.clauses.is_empty());
    in_list || function.over.is_some() || function.filter.is_some() || !function.within_group.is_empty()
}

fn copy_clauses(from: &Function, to: &mut Function) {
    to.filter.clone_from(&from.filter);
    to.over.clone_from(&from.over);
    to.null_treatment = from.null_treatment.or(to.null_treatment);
    let mut order = from.within_group.clone();
    let first_argument = arguments_of(to).first().map(|first| Expr::clone(first));
    let FunctionArguments::List(list) = &mut to.args else { return };
    if let FunctionArguments::List(written) = &from.args {
        list.duplicate_treatment = written.duplicate_treatment;
        list.clauses.clone_from(&written.clauses);
    }
    if !order.is_empty() {
        list.clauses.push(FunctionArgumentClause::OrderBy(std::mem::take(&mut order)));
    }
    // DataFusion orders distinct values only by the very expression that it aggregates, which may have been converted.
    for clause in list.clauses.iter_mut().filter(|_| list.duplicate_treatment.is_some()) {
        if let (FunctionArgumentClause::OrderBy(terms), Some(Expr::Function(converted))) = (clause, &first_argument)
            && let [term] = terms.as_mut_slice()
            && arguments_of(&mut converted.clone()) == [&mut term.expr]
        {
            term.expr = Expr::Function(converted.clone());
        }
    }
}

fn unknown(name: &str, count: usize, dialect: Dialect) -> Error {
    let is_word = name.chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter)) && name != ".";
    if definitions::of(name, dialect).next().is_some() {
        return differs(dialect, format!("`{name}` with {}", counted(count, "argument")));
    }
    let error = differs(dialect, format!("{}`{name}`", if is_word { "the function " } else { "" }));
    if !is_word || dialect == Dialect::Common && definitions::is_in_some_dialect(name) {
        return error;
    }
    let near =
        nearest(name, definitions::names(dialect).sorted()).map(|near| format!("did you mean `{near}`? If not, "));
    let set_dialect = if dialect == Dialect::Common { "set `dialect:`, " } else { "" };
    error.hint(format_args!(
        "{}{set_dialect}define it under `functions:` in the project file, or export the model from the warehouse and give it an \
         `external` location",
        near.unwrap_or_default()
    ))
}
