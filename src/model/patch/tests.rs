use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use super::{Patch, PatchCause, PatchError, PatchOperation};

/// Reads `add /path json`, `remove /path` or `move /from /path`.
fn operation(text: &str) -> PatchOperation {
    let mut words = text.trim().splitn(3, ' ').map(str::to_owned);
    let [verb, path, json] = [(); 3].map(|()| words.next().unwrap_or_default());
    match verb.as_str() {
        "add" => PatchOperation::Add { path, json },
        "set" => PatchOperation::Set { path, json },
        "replace" => PatchOperation::Replace { path, json },
        "remove" => PatchOperation::Remove { path },
        "increment" => PatchOperation::Increment { path, json },
        "move" => PatchOperation::Move { from: path, path: json },
        _ => panic!("unknown operation {verb}"),
    }
}

fn apply(body: &str, operations: &str) -> Result<String, PatchError> {
    Patch::new(operations.split(';').map(operation).collect())?.apply(body)
}

/// Checks lines of `item | operations | the result or the cause of the refusal`.
fn check(table: &str) {
    for line in table.trim().lines() {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let actual = apply(cells[0], cells[1]).unwrap_or_else(|error| match error {
            PatchError::Operation { cause, .. } => format!("{cause:?}"),
            other => panic!("{other}"),
        });
        assert!(actual.starts_with(cells[2]), "{line}\ngave {actual}");
    }
}

#[test]
fn operations_on_objects() {
    check(
        r#"
        {"b":1,"a":2} | add /c [ 1, 2 ]; add /b 3 | {"b":3,"a":2,"c":[1,2]}
        {} | set /a {}; set /a/b null; replace /a/b true | {"a":{"b":true}}
        {"a":1,"b":2,"c":3} | remove /a; remove /c | {"b":2}
        {} | add /a~1b~0" 1; add / 2; add /- 3; add /0 4 | {"a/b~\"":1,"":2,"-":3,"0":4}
        {"a":{}} | add /a/_ts 1 | {"a":{"_ts":1}}
        {"a":1} | replace /b 1 | MissingTarget
        {"a":1} | remove /b | MissingTarget
        {"a":1} | set /b/c 1 | MissingParent
        {"a":"{}"} | add /a/b 1 | MissingParent
        "#,
    );
}

#[test]
fn operations_on_arrays() {
    check(
        r#"
        {"a":[1,2]} | add /a/0 0; add /a/3 3; add /a/- 4 | {"a":[0,1,2,3,4]}
        {"a":[1,2]} | set /a/0 0; set /a/2 3; set /a/- 4 | {"a":[0,2,3,4]}
        {"a":[1,[2],3]} | remove /a/0; replace /a/0/0 5 | {"a":[[5],3]}
        {"a":[1]} | add /a/2 0 | IndexOutOfRange(1)
        {"a":[1]} | set /a/99999999999999999999 0 | IndexOutOfRange(1)
        {"a":[]} | add /a/1 0 | IndexOutOfRange(0)
        {"a":[[]]} | add /a/1/0 0 | MissingParent
        {"a":[[]]} | add /a/-/0 0 | MissingParent
        {"a":[1]} | replace /a/1 0 | MissingTarget
        {"a":[1]} | remove /a/- | MissingTarget
        {"a":[1]} | add /a/00 0 | InvalidIndex
        {"a":[1]} | add /a/+0 0 | InvalidIndex
        "#,
    );
}

#[test]
fn increments() {
    check(
        r#"
        {"n":9007199254740993} | increment /n 2 | {"n":9007199254740995}
        {"n":9007199254740993} | increment /n -2.0 | {"n":9007199254740991}
        {"n":[1]} | increment /n/0 0.5; increment /m 1.50 | {"n":[1.5],"m":1.50}
        {"n":1.5} | increment /n 0.5 | {"n":2}
        {"n":1e30} | increment /n -1e30 | {"n":0}
        {"n":9223372036854775806} | increment /n 1 | {"n":9223372036854775807}
        {"n":9223372036854775807} | increment /n 1 | Overflow
        {"n":-9223372036854775808} | increment /n -1 | Overflow
        {"n":1000000000000000000000000000000000000000001} | increment /n 1 | Overflow
        {"n":1e308} | increment /n 1e308 | Overflow
        {"n":1e999} | increment /n 1 | Overflow
        {} | increment /n 9223372036854775808 | Overflow
        {"n":null} | increment /n 1 | TargetNotNumber
        {"n":1} | increment /n "1" | AmountNotNumber
        {"n":[]} | increment /n/0 1 | MissingTarget
        "#,
    );
}

#[test]
fn moves() {
    check(
        r#"
        {"a":1.0,"b":{}} | move /a /b/c | {"b":{"c":1.0}}
        {"a":1,"ab":2} | move /a /ab | {"ab":1}
        {"a":{"b":1}} | move /a/b /a | {"a":1}
        {"a":[1,2,3]} | move /a/0 /a/2 | {"a":[2,3,1]}
        {"a":1,"b":2} | move /a /a | {"a":1,"b":2}
        {"a":{}} | move /a /a/b | MoveIntoItself
        {} | move /a /a | MissingTarget
        {"a":1} | move /a /b/c | MissingParent
        "#,
    );
}

#[test]
fn what_is_not_named_stays_byte_for_byte() {
    check(
        r#"
        {"z":9007199254740993,"\u0079":[1.0,1E5,1e999],"x":"\/"} | add /y/- -0 | {"z":9007199254740993,"\u0079":[1.0,1E5,1e999,-0],"x":"\/"}
        {"a":1,"b":2,"a":3} | increment /a 1 | {"a":1,"b":2,"a":4}
        {"a":1,"b":2,"\u0061":3} | remove /a | {"b":2}
        {"a":1,"a":2} | remove /a | {}
        {"b":0,"a":1,"a":2,"c":3,"a":4,"d":5} | remove /a | {"b":0,"c":3,"d":5}
        {"a":[1],"a":{"b":1}} | set /a/b 2 | {"a":[1],"a":{"b":2}}
        {"a":{"b":{}},"a":{}} | add /a/b/c 1 | MissingParent
        "#,
    );
}

#[test]
fn operations_are_checked_without_the_item() {
    check(
        r#"
        {} | remove a | InvalidPointer
        {} | remove /a~2 | InvalidPointer
        {} | remove | Root
        {} | set /_ts 1 | SystemProperty
        {} | move /_etag /a | SystemProperty
        {} | set /a word | InvalidValue(Malformed
        {} | set /a 1,"id":2 | InvalidValue(Malformed
        {} | set /a "\udc00" | InvalidValue(LoneSurrogate
        "#,
    );
    for (count, is_allowed) in [(0, false), (1, true), (10, true), (11, false)] {
        let patch = Patch::new(vec![operation("remove /a"); count]);
        assert_eq!(patch.is_ok(), is_allowed);
    }
}

#[test]
fn an_error_names_its_operation_and_path() {
    let message = apply("{}", "set /a 1; move /b /a").unwrap_err().to_string();
    assert!(message.starts_with(r#"patch operation 1, at path "/b": the item has nothing"#));
}

#[test]
fn the_deepest_item_can_be_patched() {
    let nested = |value| format!("{}{value}{}", r#"{"a":"#.repeat(128), "}".repeat(128));
    let increment = |depth| apply(&nested(1), &format!("increment {} 1", "/a".repeat(depth)));
    assert_eq!(increment(128), Ok(nested(2)));
    let Err(PatchError::Operation { cause, .. }) = increment(100_000) else {
        panic!("a path deeper than any item was accepted");
    };
    assert_eq!(cause, PatchCause::PathTooDeep);
}

/// The same rules, over a tree.
fn model(item: &mut Value, verb: &str, path: &str, value: Value) -> Option<Value> {
    match verb {
        "replace" => return Some(std::mem::replace(item.pointer_mut(path)?, value)),
        "set" if item.pointer(path).is_some() => return model(item, "replace", path, value),
        "increment" if let Some(current) = item.pointer(path) => {
            let total = current.as_i64()? + value.as_i64()?;
            return model(item, "replace", path, total.into());
        }
        "increment" if !value.is_number() => return None,
        "move" => {
            let destination = value.as_str()?;
            if destination.starts_with(&format!("{path}/")) {
                return None;
            }
            let moved = model(item, "remove", path, Value::Null)?;
            return model(item, "add", destination, moved);
        }
        _ => {}
    }
    let (parent, last) = path.rsplit_once('/')?;
    match item.pointer_mut(parent)? {
        Value::Object(members) if verb == "remove" => return members.remove(last),
        Value::Object(members) => drop(members.insert(last.to_owned(), value)),
        Value::Array(elements) => {
            let length = elements.len();
            let index = last.parse().ok().or((last == "-").then_some(length))?;
            match verb {
                "remove" if index < length => return Some(elements.remove(index)),
                "add" | "set" if index <= length => elements.insert(index, value),
                _ => return None,
            }
        }
        _ => return None,
    }
    Some(Value::Null)
}

fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        3 => (-9..9_i64).prop_map(Value::from),
        1 => "[]}\",\\\\é]{0,3}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 16, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            btree_map("[ab0]", inner, 0..4).prop_map(Value::from_iter),
        ]
    })
}

fn step() -> impl Strategy<Value = (&'static str, String, Value)> {
    const PATH: &str = "/[ab](/[ab01-]){0,2}";
    let verbs = select(vec!["add", "set", "replace", "remove", "increment"]);
    prop_oneof![
        4 => (verbs, PATH, value()),
        1 => (Just("move"), PATH, PATH.prop_map(Value::from)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn patches_agree_with_a_model(first in value(), second in value(), steps in vec(step(), 1..=10)) {
        let mut item = serde_json::json!({ "a": first, "b": second });
        let original = item.to_string();
        let mut accepted = Vec::new();
        for (verb, path, value) in steps {
            let operand = match value.as_str() {
                Some(destination) if verb == "move" => destination.to_owned(),
                _ => value.to_string(),
            };
            accepted.push(format!("{verb} {path} {operand}"));
            let actual = apply(&original, &accepted.join(";")).ok();
            let mut next = item.clone();
            let expected = model(&mut next, verb, &path, value).map(|_| next);
            prop_assert_eq!(&actual.map(|json| json.parse::<Value>().unwrap()), &expected);
            match expected {
                Some(next) => item = next,
                None => drop(accepted.pop()),
            }
        }
    }

    #[test]
    fn any_pointer_and_value_give_an_error_or_compact_json(path in "[/~01aé-]{0,6}", json in "[]\\[{}\":,1e.\\\\ -]{0,6}") {
        for verb in ["add", "set", "replace", "remove", "increment", "move"] {
            if let Ok(patched) = apply(r#"{"a":[1,{"é":""}],"":{}}"#, &format!("{verb} {path} {json}")) {
                prop_assert_eq!(super::json::compact(&patched)?, patched);
            }
        }
    }
}
