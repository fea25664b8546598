//! Keeping times in microseconds.
//!
//! DataFusion compares a time with text, a date or `now()` in nanoseconds, which end in the year 2262. Histories
//! hold `9999-12-31`.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast, try_cast};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::optimizer::{Analyzer, AnalyzerRule};

/// DataFusion's own rules, then ours, then coercion again to settle what ours changed.
pub fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let mut rules = Analyzer::new().rules;
    rules.push(Arc::new(ToMicros));
    rules.push(Arc::new(TypeCoercion::new()));
    rules
}

#[derive(Debug)]
struct ToMicros;

impl AnalyzerRule for ToMicros {
    fn name(&self) -> &str {
        "to_micros"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            // The schema of a VALUES list is fixed when it is parsed.
            if matches!(plan, LogicalPlan::Values(_)) {
                return Ok(Transformed::no(plan));
            }
            let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
            let plan = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(|expr| Ok(in_micros(expr, &schema)))?.update_data(|expr| name.restore(expr)))
            })?;
            Ok(Transformed::yes(plan.data.recompute_schema()?))
        });
        Ok(rewritten?.data)
    }
}

/// The same change for a lone expression that has been coerced.
pub fn expression_in_micros(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    Ok(expr.transform_up(|expr| Ok(in_micros(expr, schema)))?.data)
}

/// Casts and functions are where nanoseconds come from.
fn in_micros(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let may_be_nanos = matches!(expr, Expr::Cast(_) | Expr::TryCast(_) | Expr::ScalarFunction(_));
    let Some(Ok(DataType::Timestamp(TimeUnit::Nanosecond, zone))) = may_be_nanos.then(|| expr.get_type(schema)) else {
        return Transformed::no(expr);
    };
    let micros = DataType::Timestamp(TimeUnit::Microsecond, zone);
    Transformed::yes(match expr {
        Expr::Cast(inner) => cast(*inner.expr, micros),
        Expr::TryCast(inner) => try_cast(*inner.expr, micros),
        function => cast(function, micros),
    })
}
