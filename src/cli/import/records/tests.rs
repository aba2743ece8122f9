use proptest::prelude::*;

use super::*;

/// Gives a few bytes at a time, as a pipe may.
struct Trickle<'a>(&'a [u8], usize);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.1.min(buffer.len());
        self.0.read(&mut buffer[..length])
    }
}

/// Each record's id, or `!` and its line.
fn outline(input: impl Read) -> String {
    let mut records = Records::new(input);
    let word = |record: Record| match record.json {
        Ok(text) => json::member(&text, "id").unwrap_or("?").replace('"', ""),
        Err(_) => format!("!{}", record.position.line),
    };
    std::iter::from_fn(|| records.next().unwrap()).map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_layout_gives_the_same_records_however_it_arrives() {
    let (a, b) = (r#"{"id":"a","n":-1.5e+3,"in":[{"id":"x"}]}"#, r#"{"id":"b","text":"}]\"{"}"#);
    let pretty = |text: &str| serde_json::to_string_pretty(&text.parse::<serde_json::Value>().unwrap()).unwrap();
    let wrapper = format!(r#"{{"_rid":"r}}","Documents":[{a},{b}],"_count":2}}"#);
    for text in [
        format!("{a}\n{b}"),
        format!("\u{feff}\r\n{a}\r\n\r\n \r\n{b}\r\n"),
        format!("{a}{b}"),
        format!("{}\n{}\n", pretty(a), pretty(b)),
        format!("[{a},{b}]"),
        format!("[{a}]\n[]\n[{b}]\n"),
        pretty(&format!("[{a},{b}]")),
        format!("{{\"Documents\":[{a}]}}\n{{\"Documents\":[{b}]}}\n"),
        format!(r#"{{"value":[{a},{b}],"Count":2}}"#),
        format!(r#"{{"Count":1,"Items":[{a}],"LastEvaluatedKey":{{"id":{{"S":"}}"}}}}}} {{"Items":[{b}]}}"#),
        pretty(&format!(r#"{{"Items":[{a},{b}],"ScannedCount":2,"LastEvaluatedKey":{{}},"ConsumedCapacity":null}}"#)),
        pretty(&wrapper),
        wrapper,
    ] {
        for size in [1, 7, usize::MAX] {
            assert_eq!(outline(Trickle(text.as_bytes(), size)), "a b", "{text}");
        }
    }
}

#[test]
fn a_broken_record_takes_no_other_with_it_and_yields_no_nested_item() {
    for (text, expected) in [
        ("{'id':'a'\n{'id':'b'}", "!1 b"),
        ("{'id':'a','x':\n{'id':'b'}\n{'id':'c'}", "!1 b c"),
        ("{'id':'a','x':[\n{'id':'b'}", "!1 b"),
        ("{'id':'a\n{'id':'b'}", "!1 b"),
        ("{'id':'a'},'x':{'id':'x'}}\n{'id':'b'}", "!1 b"),
        ("what\nnull\n{'id':'b'}\n{'id':", "!1 !2 b !4"),
        ("[{'id':'a',oops,'x':[{'id':'x'},{'id':'y'}]},{'id':'b'}]", "!1 b"),
        ("[{'id':'a',{'id':'b'},5,null,{'id':'c'},{oops}]", "!1 b !1 !1 c !1"),
        ("[\n {\n  'id': 'a,\n  'x': [\n   {\n    'id': 'x'\n   }\n  ]\n },\n {\n  'id': 'b'\n }\n]", "!2 b"),
        ("[\n {\n  'id': 'a'\n },\n {\n  'id': 'b'\n]", "a !5"),
        ("[{'id':'a'},\n{'id':'b'}", "a b !2"),
        ("{'Documents':[{'id':'a'},{oops},{'id':'b'}],'_count':3}", "a !1 b"),
        ("{'Documents':[{'id':'a'}]", "a !1"),
        ("{'Documents':[{'id':'x'}],'id':'a'}", "a"),
        ("{'value':[{'id':'x'}],'Count':1,'id':'a'}", "a"),
        ("{'value':[{'id':'x'}]}\n{'Items':[{'id':'x'}],'sku':1}", "? ?"),
        ("{'value':[{'id':'x'}],'id':oops}\n{'id':'b'}", "!1 b"),
        ("{'id':'a'}\n\u{feff}{'id':'b'}", "a b"),
    ] {
        assert_eq!(outline(text.replace('\'', "\"").as_bytes()), expected, "{text}");
    }
}

#[test]
fn memory_does_not_grow_with_a_record_or_a_wrapper() {
    let endless = io::repeat(b'x').take(RECORD_BYTES as u64 + (1 << 20));
    let mut records = Records::new(br#"{"Documents":[{"id":""#.chain(endless).chain(&br#""},{"id":"b"}]}"#[..]));
    assert!(records.next().unwrap().unwrap().json.unwrap_err().why.contains("over 16 MiB"));
    assert!(records.buffer.len() <= CHUNK_BYTES);
    assert_eq!(records.next().unwrap().unwrap().json.unwrap(), r#"{"id":"b"}"#);
    assert!(records.next().unwrap().is_none());
}

#[test]
fn a_wrapper_may_be_longer_than_a_record() {
    let record = format!(r#"{{"id":"a","text":"{}"}}"#, "x".repeat(RECORD_BYTES / 2));
    for name in ["value", "Items"] {
        let text = format!(r#"{{"{name}":[{record},{record},{record}],"Count":3}}"#);
        assert_eq!(outline(text.as_bytes()), "a a a");
    }
}

proptest! {
    #[test]
    fn any_text_comes_to_an_end(text in r#"(\{|\}|\[|\]|"|\\|,|:|\n| |1|é|"id"|\{"Documents":\[){0,40}"#) {
        prop_assert!(outline(text.as_bytes()).split(' ').count() <= text.len() + 1);
    }

    #[test]
    fn a_line_that_is_cut_anywhere_spares_its_neighbours(length in 1..45_usize) {
        let line = r#"{"id":"x","a":[{"id":"y"},"\"",-1.5],"b":{"c":1}}"#;
        let text = format!("{{\"id\":\"a\"}}\n{}\n{{\"id\":\"b\"}}\n", &line[..length]);
        prop_assert_eq!(outline(text.as_bytes()), "a !2 b");
    }
}

#[test]
fn lines_that_were_all_cut_after_a_colon_are_not_each_parsed_to_the_end() {
    let text = format!("{}{{\"id\":\"b\"}}\n{{\n \"id\":\"c\"\n}}\n", "{\"id\":\"a\",\"v\":\n".repeat(100));
    let mut records = Records::new(text.as_bytes());
    let whys = Vec::from_iter((0..100).map(|_| records.next().unwrap().unwrap().json.unwrap_err().why));
    // Only a parse that has reached the valid records can find fault with them.
    assert_eq!(whys.iter().filter(|why| why.contains("expected `,` or `}`")).count(), MOST_REREADS);
    assert!(outline(text.as_bytes()).ends_with("!99 !100 b c"));
}
