use super::*;

#[track_caller]
fn check(template: &str, ty: ColumnType, value: &str, keys: &[&str]) {
    assert_eq!(Outcome::of_value(template, ty, text(value)).shown(), keys, "{template} of {value}");
}

#[test]
fn filters_apply_from_left_to_right() {
    check("k:{c|trim|lower}", TEXT, " \u{a0}ÉTÉ ΟΔΟΣ\n", &["k:été οδος"]);
    check("k:{ c | upper }", TEXT, "straße", &["k:STRASSE"]);
    check("k:{c|trim}", TEXT, "  ", &["k:"]);
    check("k:{c|urlencode}", TEXT, "a b+é/~._-", &["k:a%20b%2B%C3%A9%2F~._-"]);
    check("k:{c|lower|md5|upper}", TEXT, "ABC", &["k:900150983CD24FB0D6963F7D28E17F72"]);
    check("k:{c|sha1}", TEXT, "abc", &["k:a9993e364706816aba3e25717850c26c9cd0d89d"]);
    check("k:{c|sha256}", TEXT, "abc", &["k:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"]);
    assert_eq!(Outcome::of_value("k:{c|trim|lower}", TEXT, Value::Text(b" A\xc9 ")).keys, [b"k:a\xc9"]);
}

#[test]
fn null_gives_no_key_unless_there_is_a_default() {
    let of_null = |template| Outcome::of_value(template, array(TEXT), Value::Null).shown();
    assert!(of_null("k:{c|md5}:{0..9}").is_empty());
    assert_eq!(of_null("k:{c|upper|default:none}"), ["k:none"]);
    assert_eq!(of_null("k:{c[]|default:'a|}''b'|upper}"), ["k:A|}'B"]);
    assert_eq!(of_null("k{':{c}'|default:}"), ["k"]);
    assert_eq!(of_null("k:{'{c}','all'}"), ["k:all"]);
    check("k:{c|default:none}", TEXT, "", &["k:"]);
    assert!(rule("k{':{c}'|default:}").has_default("c") && !rule("k:{c|default:x}:{'{c}'}").has_default("c"));
}

#[test]
fn arrays_give_a_key_for_each_element() {
    let odd = r#"{a,"b, c","q\"\\",NULL,"NULL","","{x}"}"#;
    check("k:{c[]}", array(TEXT), odd, &["k:", "k:NULL", "k:a", "k:b, c", "k:q\"\\", "k:{x}"]);
    check("k:{c[]|default:-}", array(INT), "[0:1][-1:0]={{1,2},{NULL,4}}", &["k:-", "k:1", "k:2", "k:4"]);
    check("k:{c[]|default:-}", array(INT), "{}", &[]);
    check("k:{c[]}", array(BOOL), "{t,f}", &["k:false", "k:true"]);
    check("k:{c[]}", array(CHAR), r#"{"a  ","   "}"#, &["k:", "k:a"]);
    check("k:{c[]}", array(scalar(603)), "{(1,1),(0,0);(2,2),(1,1)}", &["k:(1,1),(0,0)", "k:(2,2),(1,1)"]);
    check("k:{c}", array(INT), "{1,2}", &["k:{1,2}"]);
    check("k:{c[]}", array(INT), "1 2", &["?"]);
}

#[test]
fn json_fields_are_spelled_as_sql_spells_them() {
    let document = r#" {"s": "old", "\u0073": "a\"\u00e9", "n": 1.50, "b": true, "z": null, "o": {"k": [1, 2]},
        "a b": 7, "rows": [{"id": 1}, {"id": "x"}, {}, 3], "lone": "\ud800"} "#;
    for (template, keys) in [
        ("k:{c->s}", &["k:a\"é"][..]),
        ("k:{c->>'n'}:{c->b}", &["k:1.50:true"]),
        ("k:{c->z}", &[]),
        ("k:{c->absent->deeper|default:-}", &["k:-"]),
        ("k:{c->o}", &[r#"k:{"k": [1, 2]}"#]),
        ("k:{c->o->k[]}", &["k:1", "k:2"]),
        ("k:{c->o->k->1}", &["k:2"]),
        ("k:{c->o->k->-2}", &["k:1"]),
        ("k:{c->o->k->-3}", &[]),
        ("k:{c->\"a b\"[]}", &["k:7"]),
        ("k:{c->rows[]->id}", &["k:1", "k:x"]),
    ] {
        check(template, JSON, document, keys);
    }
    check("k:{c[]->id}", array(JSON), r#"{"{\"id\": 1}",NULL,"{\"id\": 2}"}"#, &["k:1", "k:2"]);
    let deep = format!(r#"{{"deep": {}{}, "id": 5}}"#, "[".repeat(100_000), "]".repeat(100_000));
    check("k:{c->id}", JSON, &deep, &["k:5"]);
}

#[test]
fn ranges_and_alternatives_multiply() {
    check("{'v3','v4'}:{c}:{0..1}", INT, "7", &["v3:7:0", "v3:7:1", "v4:7:0", "v4:7:1"]);
    check("k:{08..10}", INT, "7", &["k:08", "k:09", "k:10"]);
    check(
        "k:{'id={c}'|urlencode}{'', ':it''s {'a','b'}'}",
        INT,
        "7",
        &["k:id%3D7", "k:id%3D7:it's a", "k:id%3D7:it's b"],
    );
    check("cart:{{{c}}}", INT, "7", &["cart:{7}"]);
    check("it's:{\"c\"}:${{x}}*", TEXT, "{c}*", &["it's:{c}*:${x}*"]);
}

#[test]
fn a_bad_template_is_blamed_on_the_right_bytes() {
    for (template, blamed, cause) in [
        ("user:{id", "{id", "never closed"),
        ("user:id}", "}", "closes nothing"),
        ("user:{}", "", "column's name"),
        ("user:{id|lowr}", "lowr", "unknown filter"),
        ("user:{id|default}", "default", "needs its text"),
        ("user:{v3,v4}", ",", "in quotes"),
        ("user:{'v3}", "'v3", "never closed"),
        ("user:{tags[1]}", "[", "nothing inside"),
        ("user:{data->}", "", "name of a field"),
        ("user:{7..0}", "7..0", "lower number"),
        ("user:{a..z}", "a..z", "whole number"),
        ("k{0..999}{0..999}", "k{0..999}{0..999}", "more than 50000 keys"),
        ("{id}", "{id}", "literal text"),
        ("{'id={id}'|md5}", "{'id={id}'|md5}", "literal text"),
        ("{'a',''}{id}", "{'a',''}{id}", "literal text"),
        (&"{'".repeat(9), "{'", "nest at most"),
    ] {
        let error = Rule::new(template).unwrap_err();
        assert!(error.cause.contains(cause), "{template}: {error:?}");
        assert_eq!(&template[error.span], blamed, "{template}");
    }
}

#[test]
fn a_step_that_does_not_fit_the_type_is_named_and_makes_keys_unknowable() {
    for (template, ty, cause) in [
        ("k:{c[]}", TEXT, "needs an array"),
        ("k:{'{c->a}'}", TEXT, "needs a json"),
        ("k:{c->a}", array(JSON), "needs a json"),
        ("k:{c[][]}", array(INT), "every dimension"),
    ] {
        assert!(rule(template).misfit("c", ty).unwrap().contains(cause), "{template}");
        check(template, ty, "{}", &["?"]);
    }
    assert_eq!(rule("k:{c[]->a[]}:{d}").misfit("c", array(JSON)), None);
}

#[test]
fn a_row_past_a_limit_is_unknowable_and_one_at_the_limit_is_not() {
    let cause = |template: &str, ty, value: String| {
        let outcome = Outcome::of_value(template, ty, text(&value));
        assert_ne!(outcome.keys.is_empty(), outcome.unknowable.is_empty());
        outcome.unknowable.into_iter().map(|(_, cause)| cause).collect::<String>()
    };
    let elements = |element: &str, count| format!("{{{}}}", vec![element; count].join(","));
    assert_eq!(cause("k:{c}", TEXT, "x".repeat(MAX_KEY_BYTES - 2)), "");
    assert!(cause("k:{c}", TEXT, "x".repeat(MAX_KEY_BYTES - 1)).contains("longer than 16384 bytes"));
    assert_eq!(cause("k:{c|md5}", TEXT, "x".repeat(1 << 20)), "");
    assert!(cause("k:{c|md5}", TEXT, "x".repeat((1 << 20) + 1)).contains("more than 1 MiB"));
    assert_eq!(cause("k:{c[]}", array(INT), elements("1", MAX_KEYS_PER_ROW)), "");
    assert!(cause("k:{c[]}", array(INT), elements("1", MAX_KEYS_PER_ROW + 1)).contains("more than 50000 keys"));
    assert!(cause(&"k{c[]}".repeat(9), array(INT), elements("1", 1000)).contains("more than 50000 keys"));
    assert!(cause("k:{c}:{0..999}", TEXT, "x".repeat(5000)).contains("4 MiB of keys"));
    assert!(cause("k:{c}:{0..49999}", TEXT, "x".repeat(1 << 19)).contains("4 MiB of keys"));
}

#[test]
fn a_rule_past_a_limit_leaves_the_others_their_keys() {
    let rules = ["a:{c}:{0..799}", "b:{c}:{0..799}", "c:{c}", "d:{c}{c}{c}{c}"].map(rule);
    let columns = [Column { name: "c", ty: TEXT, in_identity: true }];
    let outcome = Outcome::of(&rules, &columns, Change::Insert { new: &[text(&"x".repeat(5000))] });
    assert_eq!(outcome.keys.len(), 801);
    assert_eq!(outcome.unknowable.iter().map(|(rule, _)| *rule).collect::<Vec<_>>(), [1, 3]);
}
