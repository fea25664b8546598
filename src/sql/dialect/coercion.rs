//! The warehouse's implicit casts, made on a plan whose types are final.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::functions::core::coalesce;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, ScalarFunctionArgs, ScalarUDFImpl,
    Signature, Union, Volatility, cast,
};
use itertools::Itertools;

use super::call::Call;
use super::differs;
use super::types::{JSON, Operand, Purpose, common_type, describe};
use crate::model::{Dialect, Error, Result};
use crate::sql::primitives::Primitive;
use crate::sql::primitives::cast::{Mode, Target};
use crate::values::types::is_text;

pub fn coerce_plan(plan: LogicalPlan, dialect: Dialect) -> Result<LogicalPlan> {
    // The rounds of a recursive query must keep the types that it was planned with.
    let is_recursive = plan.exists(|node| Ok(matches!(node, LogicalPlan::RecursiveQuery(_))))?;
    let coerced = plan.transform_up_with_subqueries(|plan| {
        if let LogicalPlan::Union(union) = plan {
            return Ok(Transformed::yes(coerce_union(union, dialect)?));
        }
        let schema = merge_schema(&plan.inputs());
        if let LogicalPlan::Sort(sort) = &plan {
            sort.expr.iter().try_for_each(|term| check_order(&term.expr, &schema, dialect))?;
        }
        let is_projection = matches!(plan, LogicalPlan::Projection(_)) && !is_recursive;
        let names = NamePreserver::new(&plan);
        let plan = plan.map_expressions(|expr| {
            let name = names.save(&expr);
            let mut expr = coerce(expr, &schema, dialect)?;
            // A literal's type is settled once it becomes a column.
            if let (Expr::Literal(ScalarValue::Int64(_), _), true) = (expr.clone().unalias(), is_projection) {
                let to = operand(&expr, &schema)?.type_beside(&[], dialect);
                expr = cast(expr.unalias(), to);
            }
            Ok(Transformed::yes(name.restore(expr)))
        })?;
        Ok(Transformed::yes(plan.data.recompute_schema()?))
    });
    Ok(coerced?.data)
}

fn coerce_union(union: Union, dialect: Dialect) -> Result<LogicalPlan> {
    let operand_of = |input: &LogicalPlan, column: usize| match input {
        LogicalPlan::Projection(projection) => operand(&projection.expr[column], projection.input.schema()),
        _ => Ok(Operand { data_type: input.schema().field(column).data_type().clone(), literal: None }),
    };
    let type_of = |column| {
        let operands: Vec<_> = union.inputs.iter().map(|input| operand_of(input, column)).try_collect()?;
        let name = union.schema.field(column).name();
        let has_text = operands.iter().any(|operand| {
            operand.data_type == DataType::Utf8View || operand.literal.is_some() && is_text(&operand.data_type)
        });
        let has_other = operands.iter().any(|operand| !is_text(&operand.data_type) && !operand.data_type.is_null());
        match dialect {
            Dialect::Duckdb if has_text && has_other => return Ok(DataType::Utf8View),
            Dialect::Common if has_text && has_other => {
                return Err(differs(dialect, format!("a UNION of `{name}` with text")));
            }
            _ => {}
        }
        common_type(&operands, Purpose::Choice, dialect)
            .map_err(|error| error.within(format_args!("`{name}` in a UNION")))
    };
    let types: Vec<_> = (0..union.schema.fields().len()).map(type_of).try_collect()?;
    let converted = |input: &Arc<LogicalPlan>| {
        let schema = input.schema();
        let columns =
            schema.columns().into_iter().zip(&types).zip(union.schema.fields()).map(|((column, to), field)| {
                Ok::<_, Error>(convert(Expr::Column(column), to, schema, dialect)?.alias(field.name()))
            });
        let is_settled = schema.fields().iter().map(|field| field.data_type()).eq(&types);
        Ok::<_, Error>(match is_settled {
            true => input.clone(),
            false => Arc::new(
                LogicalPlanBuilder::new_from_arc(input.clone())
                    .project(columns.collect::<Result<Vec<_>>>()?)?
                    .build()?,
            ),
        })
    };
    Ok(LogicalPlan::Union(Union::try_new_with_loose_types(union.inputs.iter().map(converted).try_collect()?)?))
}

pub fn coerce(expr: Expr, schema: &DFSchema, dialect: Dialect) -> Result<Expr> {
    let coerced = expr.transform_up(|mut expr| {
        match &mut expr {
            Expr::BinaryExpr(binary) if !matches!(binary.op, Operator::And | Operator::Or) => {
                let is_equality = !matches!(binary.op, Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq);
                unify(vec![&mut binary.left, &mut binary.right], Purpose::Comparison, schema, dialect)?;
                if !is_equality {
                    check_order(&binary.left, schema, dialect)?;
                }
            }
            Expr::Between(between) => {
                unify(
                    vec![&mut between.expr, &mut between.low, &mut between.high],
                    Purpose::Comparison,
                    schema,
                    dialect,
                )?;
                check_order(&between.expr, schema, dialect)?;
            }
            Expr::InList(list) => {
                let all = std::iter::once(&mut *list.expr).chain(&mut list.list);
                unify(all.collect(), Purpose::Comparison, schema, dialect)?;
            }
            Expr::Case(case) => {
                let results = case.when_then_expr.iter_mut().map(|(_, result)| result).chain(&mut case.else_expr);
                unify(results.map(|result| &mut **result).collect(), Purpose::Choice, schema, dialect)?;
            }
            Expr::ScalarFunction(call) if call.func.inner().is::<Coalesce>() => {
                unify(call.args.iter_mut().collect(), Purpose::Choice, schema, dialect)?;
            }
            Expr::ScalarFunction(call) => check_call(call, schema)?,
            Expr::WindowFunction(window) => {
                window.params.order_by.iter().try_for_each(|term| check_order(&term.expr, schema, dialect))?;
            }
            _ => {}
        }
        Ok(Transformed::yes(expr))
    });
    Ok(coerced?.data)
}

/// Gives the refusals that were put off while types could still change.
pub fn check_calls(expr: &Expr, schema: &DFSchema) -> Result<()> {
    let checked = expr.clone().transform_up(|expr| {
        if let Expr::ScalarFunction(call) = &expr {
            check_call(call, schema)?;
        }
        Ok(Transformed::no(expr))
    });
    Ok(checked.map(drop)?)
}

fn check_call(call: &ScalarFunction, schema: &DFSchema) -> Result<()> {
    let types = || call.args.iter().map(|argument| argument.get_type(schema)).collect::<Result<Vec<_>, _>>();
    if let Some(typed) = call.func.inner().downcast_ref::<Call>() {
        typed.program(&types()?)?;
    } else if let Some(cast) = call.func.inner().downcast_ref::<Primitive>().filter(|primitive| primitive.is_cast()) {
        cast.result_type(&types()?, Vec::new())?;
    }
    Ok(())
}

/// JSON and intervals would be ordered by how they are stored.
fn check_order(expr: &Expr, schema: &DFSchema, dialect: Dialect) -> Result<()> {
    match expr.get_type(schema)? {
        found if found == JSON || matches!(found, DataType::Interval(_)) => {
            Err(differs(dialect, format!("the order of {} values", describe(&found)))
                .hint("cast them to a number or a time"))
        }
        _ => Ok(()),
    }
}

fn operand(expr: &Expr, schema: &DFSchema) -> Result<Operand> {
    let mut bare = expr;
    while let Expr::Alias(alias) = bare {
        bare = &alias.expr;
    }
    Ok(Operand { data_type: expr.get_type(schema)?, literal: bare.as_literal().cloned() })
}

fn unify(values: Vec<&mut Expr>, purpose: Purpose, schema: &DFSchema, dialect: Dialect) -> Result<()> {
    let operands: Vec<_> = values.iter().map(|value| operand(value, schema)).try_collect()?;
    let common = common_type(&operands, purpose, dialect)?;
    // Intervals are compared by their length.
    let length = Primitive::named("_micros", dialect).filter(|_| matches!(common, DataType::Interval(_)));
    for value in values {
        *value = convert(std::mem::take(value), &common, schema, dialect)?;
        if let (Some(length), Purpose::Comparison) = (&length, purpose) {
            *value = length.call(vec![std::mem::take(value)]);
        }
    }
    Ok(())
}

pub fn convert(expr: Expr, to: &DataType, schema: &DFSchema, dialect: Dialect) -> Result<Expr> {
    let from = expr.get_type(schema)?;
    let is_plain_text = |data_type| is_text(data_type) && *data_type != JSON;
    if from == *to {
        return Ok(expr);
    }
    // The optimizer sees through DataFusion's own cast, which is right for these.
    if from.is_null() || from.is_integer() && to.is_integer() || is_plain_text(&from) && is_plain_text(to) {
        return Ok(cast(expr, to.clone()));
    }
    let converted =
        ScalarFunction::new_udf(Primitive::cast(Target::new(to.clone(), Mode::Implicit), dialect).into(), vec![expr]);
    check_call(&converted, schema)?;
    Ok(Expr::ScalarFunction(converted))
}

/// DataFusion's `coalesce`, whose own rule for types refuses a time beside text.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Coalesce {
    dialect: Dialect,
    signature: Signature,
}

impl Coalesce {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, signature: Signature::user_defined(Volatility::Immutable) }
    }
}

impl ScalarUDFImpl for Coalesce {
    fn name(&self) -> &str {
        "coalesce"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> datafusion::error::Result<Vec<DataType>> {
        if self.dialect != Dialect::Datafusion {
            let operands = types.iter().map(|found| Operand { data_type: found.clone(), literal: None }).collect_vec();
            // A refusal waits until the types are final.
            return Ok(vec![
                common_type(&operands, Purpose::Choice, self.dialect).unwrap_or(DataType::Utf8View);
                types.len()
            ]);
        }
        let time = types.iter().find(|found| found.is_temporal());
        let as_time = |found| time.filter(|_| is_text(found)).unwrap_or(found).clone();
        coalesce().coerce_types(&types.iter().map(as_time).collect_vec())
    }

    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(types.iter().find(|found| !found.is_null()).cloned().unwrap_or(DataType::Null))
    }

    fn simplify(&self, args: Vec<Expr>, context: &SimplifyContext) -> datafusion::error::Result<ExprSimplifyResult> {
        coalesce().simplify(args, context)
    }

    fn short_circuits(&self) -> bool {
        true
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        coalesce().invoke_with_args(args)
    }
}
