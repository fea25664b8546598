//! Where DataFusion's own value is wrong in any dialect: integers wrap around, and a date drops the hours added to it.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, cast};
use datafusion::optimizer::AnalyzerRule;

use super::types::zoneless;
use crate::model::Dialect;
use crate::sql::primitives::Primitive;

/// Runs on a plan that DataFusion has coerced.
#[derive(Debug)]
pub struct Corrections;

impl AnalyzerRule for Corrections {
    fn name(&self) -> &str {
        "corrections"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let corrected = plan.transform_up_with_subqueries(|plan| {
            let schema = merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(|expr| checked(expr, &schema))?.update_data(|expr| name.restore(expr)))
            })
        });
        Ok(corrected?.data)
    }
}

/// The same change for a lone expression that has been coerced.
pub fn correct(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    Ok(expr.transform_up(|expr| checked(expr, schema))?.data)
}

fn checked(expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let (name, operands) = match &expr {
        Expr::BinaryExpr(binary) if binary.op == Operator::Plus => ("_checked_add", vec![&binary.left, &binary.right]),
        Expr::BinaryExpr(binary) if binary.op == Operator::Minus => {
            ("_checked_subtract", vec![&binary.left, &binary.right])
        }
        Expr::BinaryExpr(binary) if binary.op == Operator::Multiply => {
            ("_checked_multiply", vec![&binary.left, &binary.right])
        }
        Expr::Negative(operand) => ("_checked_negate", vec![operand]),
        _ => return Ok(Transformed::no(expr)),
    };
    let are_integers = operands.iter().all(|operand| operand.get_type(schema).is_ok_and(|found| found.is_integer()));
    Ok(match Primitive::named(name, Dialect::Datafusion).filter(|_| are_integers) {
        Some(primitive) => {
            Transformed::yes(primitive.call(operands.into_iter().map(|operand| *operand.clone()).collect()))
        }
        None => Transformed::no(expr),
    })
}

/// Makes a timestamp of a date beside an interval, unless that plainly has no hours.
pub fn keep_hours(date: &mut Expr, interval: &Expr, schema: &DFSchema) -> Result<()> {
    let is_span = |expr: &Expr| matches!(expr.get_type(schema), Ok(DataType::Interval(_) | DataType::Duration(_)));
    if !date.get_type(schema).is_ok_and(|found| found == DataType::Date32) || !is_span(interval) {
        return Ok(());
    }
    let may_have_hours = interval.exists(|part| {
        Ok(match part {
            Expr::Literal(ScalarValue::IntervalMonthDayNano(Some(literal)), _) => literal.nanoseconds != 0,
            Expr::BinaryExpr(binary) if is_span(&binary.left) || is_span(&binary.right) => {
                binary.op == Operator::Divide
            }
            Expr::Case(_) | Expr::Negative(_) => false,
            _ => is_span(part),
        })
    })?;
    if may_have_hours {
        *date = cast(std::mem::take(date), zoneless());
    }
    Ok(())
}
