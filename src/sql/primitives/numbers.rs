//! Arithmetic and rounding, with each warehouse's result types.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Decimal256Array, Float64Array, new_null_array};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, Float64Type, i256};
use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};

use super::cast::exactly;
use super::{Arguments, Outcome, failed};
use crate::model::{Dialect, Error, Result};
use crate::sql::dialect::types::{NUMERIC_SCALE, digits, is_numeric_of_postgres, numeric_of_postgres};
use crate::sql::dialect::{differs, unsure};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
}

pub fn arithmetic(arguments: &Arguments, operator: Operator) -> Outcome {
    let dialect = arguments.dialect;
    let [left, right] = [0, 1].map(|position| &arguments.arrays[position]);
    let result = result_type(dialect, operator, left.data_type(), right.data_type())?;
    let kernel = match operator {
        Operator::Add => numeric::add,
        Operator::Subtract => numeric::sub,
        Operator::Multiply => numeric::mul,
        Operator::Divide => numeric::div,
        Operator::Modulo => numeric::rem,
    };
    if !result.is_decimal() {
        let left = exactly(left, &result)?;
        let mut right = exactly(right, &result)?;
        if matches!(operator, Operator::Divide | Operator::Modulo) {
            right = without_zeros(&right, arguments)?;
        }
        return kernel(&left, &right).map_err(failed);
    }
    let scales = [left, right].map(|array| digits(array.data_type()).1);
    let exact_scale = if operator == Operator::Multiply { scales[0] + scales[1] } else { scales[0].max(scales[1]) };
    let needs_no_rounding = matches!(result, DataType::Decimal128(_, scale) if i32::from(scale) == exact_scale);
    if needs_no_rounding && !matches!(operator, Operator::Divide | Operator::Modulo) {
        let left = exactly(left, &DataType::Decimal128(38, scales[0] as i8))?;
        let right = exactly(right, &DataType::Decimal128(38, scales[1] as i8))?;
        let values = kernel(&left, &right).map_err(failed)?.as_primitive::<Decimal128Type>().clone();
        return within_precision(values, &result);
    }
    decimal_arithmetic(arguments, operator, &result)
}

/// DuckDB divides floats by zero as IEEE 754 does, and gives NULL for integers. The others fail.
fn without_zeros(divisors: &ArrayRef, arguments: &Arguments) -> Outcome {
    let floats = exactly(divisors, &DataType::Float64)?;
    let floats = floats.as_primitive::<Float64Type>();
    let is_zero: arrow::array::BooleanArray = arguments.each(|row| Ok(Some(floats.value(row) == 0.0)))?;
    match arguments.dialect {
        _ if is_zero.true_count() == 0 => Ok(divisors.clone()),
        Dialect::Duckdb if divisors.data_type().is_floating() => Ok(divisors.clone()),
        _ => Err(by_zero()),
    }
}

fn by_zero() -> Error {
    failed("division by zero").hint("divide by `nullif(divisor, 0)`")
}

fn result_type(dialect: Dialect, operator: Operator, left: &DataType, right: &DataType) -> Result<DataType> {
    use DataType::{Decimal128, Float32, Float64};
    let divides = operator == Operator::Divide;
    let both = [left, right];
    if both.iter().any(|operand| operand.is_floating()) {
        let is_single = match dialect {
            Dialect::Common if both.contains(&&Float32) => return Err(differs(dialect, "arithmetic on 32-bit floats")),
            Dialect::Duckdb => !both.contains(&&Float64),
            _ => both == [&Float32; 2] && !(divides && dialect.is_spark()),
        };
        return Ok(if is_single { Float32 } else { Float64 });
    }
    let are_integers = both.iter().all(|operand| operand.is_integer());
    match dialect {
        Dialect::Common if divides => return Err(differs(dialect, "`/` on integers and decimals")),
        Dialect::Duckdb if divides => return Ok(Float64),
        Dialect::Bigquery | Dialect::Spark | Dialect::Databricks if divides && are_integers => return Ok(Float64),
        Dialect::Snowflake if divides => {}
        _ if are_integers => return Ok(if digits(left) >= digits(right) { left } else { right }.clone()),
        _ => {}
    }
    let (p1, s1) = digits(left);
    let (p2, s2) = digits(right);
    let (precision, scale) = match operator {
        Operator::Add | Operator::Subtract => ((p1 - s1).max(p2 - s2) + s1.max(s2) + 1, s1.max(s2)),
        Operator::Multiply => (p1 + p2 + 1, s1 + s2),
        Operator::Divide => (p1 - s1 + s2 + (s1 + p2 + 1).max(6), (s1 + p2 + 1).max(6)),
        Operator::Modulo => ((p1 - s1).min(p2 - s2) + s1.max(s2), s1.max(s2)),
    };
    let scale = match dialect {
        Dialect::Postgres if divides => return Ok(numeric_of_postgres(NUMERIC_SCALE)),
        Dialect::Postgres if scale > 24 || both.into_iter().any(is_numeric_of_postgres) => {
            return Ok(numeric_of_postgres(scale));
        }
        Dialect::Redshift if divides => return Ok(Decimal128(38, (s1 + p2 - s2 + 1).clamp(4, 20) as i8)),
        Dialect::Snowflake if divides => return Ok(Decimal128(38, s1.max((s1 + 6).min(12)) as i8)),
        Dialect::Snowflake => scale.min(s1.max(s2).max(12)),
        Dialect::Bigquery => return Ok(Decimal128(38, if divides { 9 } else { scale.min(9) as i8 })),
        Dialect::Spark | Dialect::Databricks if precision > 38 => (38 - (precision - scale)).max(scale.min(6)),
        Dialect::Duckdb if operator == Operator::Multiply && p1.max(p2) <= 18 && scale < 18 => {
            return Ok(Decimal128((p1 + p2).min(18) as u8, scale as i8));
        }
        Dialect::Common if scale > 6 => return Err(differs(dialect, "a product with more than 6 decimal places")),
        _ if scale > 38 => return Err(failed("a product has more than 38 decimal places")),
        _ => scale,
    };
    Ok(Decimal128(precision.min(38) as u8, scale as i8))
}

fn decimal_arithmetic(arguments: &Arguments, operator: Operator, result: &DataType) -> Outcome {
    let left = Decimals::new(&arguments.arrays[0])?;
    let right = Decimals::new(&arguments.arrays[1])?;
    let scale = i64::from(digits(result).1);
    let values = arguments.each(|row| {
        let left = left.value(row);
        let right = right.value(row);
        Ok(Some(match operator {
            Operator::Add => left + right,
            Operator::Subtract => left - right,
            Operator::Multiply => left * right,
            _ if right.is_zero() => return Err(by_zero()),
            Operator::Modulo => left % right,
            Operator::Divide if is_numeric_of_postgres(result) => {
                quotient(&left, &right, postgres_scale(&left, &right))
            }
            // Redshift's manual gives a quotient's scale, and not how it is rounded. At 4 places it is never cut.
            Operator::Divide if arguments.dialect == Dialect::Redshift => {
                let exact = Some(quotient(&left, &right, 4)).filter(|found| found * &right == left);
                exact.ok_or_else(|| {
                    unsure(Dialect::Redshift, "`/` on decimals, past 4 places,").hint("cast one side to `float`")
                })?
            }
            Operator::Divide => quotient(&left, &right, scale),
        }))
    })?;
    decimal_array(values, result)
}

/// Rounds half away from zero.
fn quotient(left: &BigDecimal, right: &BigDecimal, scale: i64) -> BigDecimal {
    let (divisor, places) = right.as_bigint_and_scale();
    let (dividend, _) = left.with_scale(scale + 1 + places).into_bigint_and_scale();
    BigDecimal::new(dividend / divisor.as_ref(), scale + 1).with_scale_round(scale, RoundingMode::HalfUp)
}

/// Postgres gives a quotient about 16 significant digits, which it estimates in groups of four.
fn postgres_scale(left: &BigDecimal, right: &BigDecimal) -> i64 {
    let leading_group = |value: &BigDecimal| {
        let weight = if value.is_zero() { 0 } else { value.order_of_magnitude().div_euclid(4) };
        (weight, value.abs().with_scale(-4 * weight).into_bigint_and_scale().0)
    };
    let (left_weight, left_group) = leading_group(left);
    let (right_weight, right_group) = leading_group(right);
    let weight = left_weight - right_weight - i64::from(left_group <= right_group);
    (16 - 4 * weight).max(left.fractional_digit_count()).max(right.fractional_digit_count()).max(0)
}

/// The values of an array of integers or decimals.
pub struct Decimals(ArrayRef, i64);

impl Decimals {
    pub fn new(array: &ArrayRef) -> Result<Self> {
        let scale = digits(array.data_type()).1;
        let array = if array.data_type().is_integer() { &exactly(array, &DataType::Decimal128(38, 0))? } else { array };
        Ok(Self(array.clone(), scale.into()))
    }

    pub fn value(&self, row: usize) -> BigDecimal {
        let Some(wide) = self.0.as_primitive_opt::<Decimal256Type>() else {
            return BigDecimal::new(self.0.as_primitive::<Decimal128Type>().value(row).into(), self.1);
        };
        BigDecimal::new(BigInt::from_signed_bytes_le(&wide.value(row).to_le_bytes()), self.1).normalized()
    }
}

/// Rounds half away from zero to the type's scale, except for Postgres' `numeric`, which must hold each value as it is.
pub fn decimal_array(values: Vec<Option<BigDecimal>>, data_type: &DataType) -> Outcome {
    let scale = i64::from(digits(data_type).1);
    let rounded = |value: &BigDecimal| value.with_scale_round(scale, RoundingMode::HalfUp);
    if is_numeric_of_postgres(data_type) {
        let wide = |value: BigDecimal| {
            let fitted = Some(rounded(&value)).filter(|fitted| *fitted == value && fitted.digits() <= 76);
            let fitted = fitted.and_then(|fitted| i256::from_string(&fitted.into_bigint_and_scale().0.to_string()));
            fitted.ok_or_else(|| too_many_digits(&value))
        };
        let values = values.into_iter().map(|value| value.map(wide).transpose());
        return Ok(Arc::new(values.collect::<Result<Decimal256Array>>()?.with_data_type(data_type.clone())));
    }
    let narrow = |value| rounded(&value).into_bigint_and_scale().0.to_i128().ok_or_else(|| too_many_digits(&value));
    let values = values.into_iter().map(|value| value.map(narrow).transpose());
    within_precision(values.collect::<Result<_>>()?, data_type)
}

pub fn too_many_digits(value: &BigDecimal) -> Error {
    failed(format!("{} has more digits than a decimal column holds", value.normalized().to_plain_string()))
        .hint("round it, or cast it to a decimal type or a float")
}

fn within_precision(values: Decimal128Array, data_type: &DataType) -> Outcome {
    let values = values.with_data_type(data_type.clone());
    values.validate_decimal_precision(values.precision()).map_err(failed)?;
    Ok(Arc::new(values))
}

/// `_round(number, places, way)`, where the way is `nearest`, `even`, `zero`, `floor` or `ceil`.
pub fn round(arguments: &Arguments) -> Outcome {
    let dialect = arguments.dialect;
    let places: i32 = arguments
        .constant(1)?
        .parse()
        .ok()
        .filter(|places: &i32| places.abs() <= 38)
        .ok_or_else(|| failed("a number can be rounded to at most 38 places"))?;
    let (mode, on_float): (_, fn(f64) -> f64) = match arguments.constant(2)?.as_str() {
        "nearest" => (RoundingMode::HalfUp, f64::round),
        "even" => (RoundingMode::HalfEven, f64::round_ties_even),
        "zero" => (RoundingMode::Down, f64::trunc),
        "floor" => (RoundingMode::Floor, f64::floor),
        _ => (RoundingMode::Ceiling, f64::ceil),
    };
    let data_type = arguments.data_type(0);
    if data_type.is_floating() {
        let floats = exactly(&arguments.arrays[0], &DataType::Float64)?;
        let factor = 10f64.powi(places.abs());
        let round = |value: f64| match value.to_string().parse::<BigDecimal>().ok().filter(|_| dialect.is_spark()) {
            // Spark rounds the digits that a float prints as.
            Some(printed) => printed.with_scale_round(places.into(), mode).to_f64().unwrap_or(value),
            None if places < 0 => on_float(value / factor) * factor,
            None => Some(on_float(value * factor) / factor).filter(|rounded| rounded.is_finite()).unwrap_or(value),
        };
        let rounded: ArrayRef = Arc::new(floats.as_primitive::<Float64Type>().unary::<_, Float64Type>(round));
        return exactly(&rounded, data_type);
    }
    let (precision, scale) = digits(data_type);
    let kept = if dialect == Dialect::Postgres { places.max(0) } else { places.clamp(0, scale) };
    let result = DataType::Decimal128((precision - scale + 1 + kept).min(38) as u8, kept as i8);
    let values = Decimals::new(&arguments.arrays[0])?;
    let rounded = arguments.each(|row| Ok(Some(values.value(row).with_scale_round(places.into(), mode))))?;
    let rounded = decimal_array(rounded, &result)?;
    if data_type.is_integer() && dialect != Dialect::Postgres { exactly(&rounded, data_type) } else { Ok(rounded) }
}

/// An integer as a float, and NULL for any other type.
pub fn rough_integer(arguments: &Arguments) -> Outcome {
    match arguments.data_type(0).is_signed_integer() {
        true => exactly(&arguments.arrays[0], &DataType::Float64),
        false => Ok(new_null_array(&DataType::Float64, arguments.rows)),
    }
}

/// DataFusion's sum of integers wraps around, which their sum as floats shows.
pub fn checked_sum(arguments: &Arguments) -> Outcome {
    let rough = arguments.arrays[1].as_primitive_opt::<Float64Type>().filter(|_| arguments.data_type(0).is_integer());
    if let Some(rough) = rough {
        let sums = arguments.integers(0)?;
        let has_wrapped = |(sum, rough): (Option<i64>, Option<f64>)| {
            sum.zip(rough).is_some_and(|(sum, rough)| (sum as f64 - rough).abs() > i64::MAX as f64)
        };
        if sums.iter().zip(rough).any(has_wrapped) {
            return Err(failed("a sum is too large for a 64-bit integer").hint("cast its values to `decimal(38,0)`"));
        }
    }
    Ok(arguments.arrays[0].clone())
}

/// `_average(sum, count)` in Spark, whose mean of decimals has four more digits than they have.
pub fn average(arguments: &Arguments) -> Outcome {
    let (precision, scale) = digits(arguments.data_type(0));
    let precision = if precision == 38 { precision } else { precision - 6 };
    decimal_arithmetic(arguments, Operator::Divide, &DataType::Decimal128(precision as u8, (scale + 4).min(38) as i8))
}

/// The text of a float, or `None` where it is not known how the warehouse prints it.
pub fn float_text(value: f64, is_single: bool, dialect: Dialect) -> Option<String> {
    let (plain, scientific) = match is_single {
        true => ((value as f32).to_string(), format!("{:e}", value as f32)),
        false => (value.to_string(), format!("{value:e}")),
    };
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return match dialect {
            Dialect::Duckdb | Dialect::Bigquery => Some(plain.to_lowercase()),
            Dialect::Snowflake => Some(plain),
            _ => Some(plain.replace("inf", "Infinity")),
        };
    };
    let exponent: i32 = exponent.parse().ok()?;
    let length = mantissa.bytes().filter(u8::is_ascii_digit).count();
    let with_point = |digits: &str| if digits.contains('.') { digits.to_owned() } else { format!("{digits}.0") };
    match dialect {
        Dialect::Postgres if (-4..if is_single { 6 } else { 15 }).contains(&exponent) => Some(plain),
        Dialect::Duckdb if (-4..16).contains(&exponent) => Some(with_point(&plain)),
        Dialect::Postgres | Dialect::Duckdb => Some(format!("{mantissa}e{exponent:+03}")),
        Dialect::Spark | Dialect::Databricks if (-3..7).contains(&exponent) => Some(with_point(&plain)),
        Dialect::Spark | Dialect::Databricks => Some(format!("{}E{exponent}", with_point(mantissa))),
        Dialect::Snowflake => ((-4..9).contains(&exponent) && length <= 9).then_some(plain),
        _ => ((-4..15).contains(&exponent) && length <= 15 && !is_single).then_some(plain),
    }
}

/// The digits that a warehouse takes a float to have, when it casts it to a decimal of this scale.
pub fn float_digits(value: f64, is_single: bool, scale: i32, dialect: Dialect) -> Option<BigDecimal> {
    match dialect {
        Dialect::Postgres | Dialect::Redshift if is_single => format!("{value:.5e}").parse().ok(),
        Dialect::Postgres | Dialect::Redshift => format!("{value:.14e}").parse().ok(),
        Dialect::Spark | Dialect::Databricks => format!("{value:e}").parse().ok(),
        Dialect::Duckdb => {
            let scaled = BigDecimal::try_from((value * 10f64.powi(scale)).round()).ok()?;
            Some(BigDecimal::new(scaled.with_scale(0).into_bigint_and_scale().0, scale.into()))
        }
        _ => BigDecimal::try_from(value).ok(),
    }
}

/// The nearest floats. Arrow's own cast rounds twice.
pub fn decimals_as_floats(array: &ArrayRef) -> Outcome {
    const EXACT: u128 = 1 << f64::MANTISSA_DIGITS;
    let decimals = Decimals::new(array)?;
    let narrow = array.as_primitive_opt::<Decimal128Type>().filter(|_| decimals.1 <= 22);
    let factor = 10f64.powi(decimals.1 as i32);
    let float = |row| match narrow.map(|narrow| narrow.value(row)).filter(|digits| digits.unsigned_abs() < EXACT) {
        Some(digits) => Some(digits as f64 / factor),
        None => decimals.value(row).to_plain_string().parse().ok(),
    };
    Ok(Arc::new((0..array.len()).map(|row| array.is_valid(row).then(|| float(row))?).collect::<Float64Array>()))
}
