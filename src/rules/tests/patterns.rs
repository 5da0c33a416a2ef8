use super::*;

fn pattern(template: &str, prefix: &str, types: &[ColumnType]) -> Pattern {
    Pattern::of_rule(&rule(template), prefix, &|_| types.to_vec())
}

#[test]
fn a_pattern_leaves_alone_what_its_template_cannot_make() {
    let md5 = "900150983cd24fb0d6963f7d28e17f72";
    for (template, types, owned, foreign) in [
        (
            "record:{c}",
            &[INT][..],
            "record:-42",
            &["record:lock:42", "record:042", "record:", "record:42\n", "xrecord:1"][..],
        ),
        ("record:{c}", &[INT, BOOL], "record:true", &["record:t"]),
        ("record:{c}", &[], "record:lock:\n42", &["recor:1"]),
        ("k:{c[]|default:none}:x", &[array(INT)], "k:none:x", &["k:other:x", "k:1:xx"]),
        ("k:{c|md5}", &[TEXT], &format!("k:{md5}"), &["k:abc", &format!("k:{}", md5.to_uppercase())]),
        ("k:{'abc'|md5}", &[], &format!("k:{md5}"), &[&format!("k:{}", "0".repeat(32))]),
        ("k:{c|urlencode}", &[TEXT], "k:a%3Ab", &["k:a:b"]),
        ("k:{c|upper}", &[BOOL], "k:TRUE", &["k:true"]),
        ("{'v3','v4'}.{c}", &[INT], "v4.1", &["v5.1", "v4x1"]),
        ("k:{c}", &[TIMESTAMPTZ], "k:2024-01-02 03:04:05.5+00", &["k:2024-01-02"]),
        ("staff", &[], "staff", &["staff:1"]),
    ] {
        let pattern = pattern(template, "", types);
        assert!(pattern.owns(owned.as_bytes()), "{template} misses {owned}");
        for key in foreign {
            assert!(!pattern.owns(key.as_bytes()), "{template} owns {key}");
        }
    }
}

#[test]
fn a_glob_takes_prefix_and_template_as_plain_text() {
    assert_eq!(pattern("a?{c}{c}:\\{c}", "[p*]", &[]).glob(), br"\[p\*\]a\?*:\\*");
    assert_eq!(pattern("staff", "p:", &[]).glob(), b"p:staff");
    assert_eq!(Pattern::of_outbox("p:", "report:").glob(), b"p:report:*");
    let owned = |templates: &[&str]| Owned::new(templates.iter().map(|text| pattern(text, "p*", &[])).collect(), &[]);
    assert_eq!(owned(&["user:{c}:x"]).glob(), br"p\*user:*:x");
    assert_eq!(owned(&["user:{c}:x", "users"]).glob(), br"p\*user*");
}

#[test]
fn markers_and_never_purge_keys_are_spared() {
    let never_purge = ["user:*:session", "p:user:[^a-c]?", r"user:\*", "[]"].map(String::from);
    let owned = Owned::new(vec![pattern("user:{c}", "p:", &[]), pattern("{c}:main", "", &[])], &never_purge);
    for key in ["p:user:1", "p:user:1:sessions", "p:user:b1", "x:main"] {
        assert!(owned.owns(key.as_bytes()), "{key}");
    }
    for key in ["p:user:1:session", "p:user:d1", "p:user:*", "user:1", "pgsqueal:1:slot:main", ""] {
        assert!(!owned.owns(key.as_bytes()), "{key}");
    }
    assert!(!Owned::new(Vec::new(), &[]).owns(b"user:1"));
}

#[test]
fn each_of_thousands_of_patterns_owns_its_keys() {
    let owned = Owned::new((0..5000).map(|n| pattern(&format!("t{n}:{{c}}"), "", &[INT])).collect(), &[]);
    for n in (0..6000).step_by(97) {
        assert_eq!(owned.owns(format!("t{n}:1").as_bytes()), n < 5000);
        assert!(!owned.owns(format!("t{n}:x").as_bytes()));
    }
}
