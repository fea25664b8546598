//! Column types, and converting values between them and from text, exactly or not at all.

pub mod calendar;
pub mod cast;
pub mod column_notes;
pub mod json_text;
pub mod leaves;
pub mod mask;
pub mod millisecond_times;
pub mod numbers;
pub mod placeholder;
pub mod postgres;
pub mod seen;
pub mod text_format;
pub mod times;
pub mod types;
