import pytest

from orchestrator.data.categories import ModelClasses, match_categories

PETS = ModelClasses(("cat", "dog", "fox"), 3)
THREE, UNKNOWN = ModelClasses(count=3), ModelClasses()


def match(text, classes):
    """`text` has `id:name` or `id:name:supercategory` for each category, and `-` if unused."""
    categories, used = [], set()
    for word in text.split():
        number, *names = word.lstrip("-").split(":")
        categories.append(
            {"id": int(number), **dict(zip(("name", "supercategory"), names, strict=False))}
        )
        used |= set() if word.startswith("-") else {int(number)}
    return match_categories(categories, used, classes)


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        ("1:FOX 2:Dog 3:cat", PETS, {1: 2, 2: 1, 3: 0}),
        ("-0:pets 1:fox 2:dog 3:cat", PETS, {1: 2, 2: 1, 3: 0}),
        ("-0:dog:none 1:dog:dog 2:cat:dog", PETS, {1: 1, 2: 0}),
        ("1:fox -2:owl -3:bat 4:cat", PETS, {1: 2, 4: 0}),
        ("1:A 2:a", ModelClasses(("a", "A"), 2), {1: 1, 2: 0}),
    ],
)
def test_categories_that_are_used_go_by_name(text, classes, expected):
    assert match(text, classes) == (expected, [])


@pytest.mark.parametrize(
    ("text", "classes", "expected"),
    [
        ("9:b 4:a 10:c", THREE, {4: 0, 9: 1, 10: 2}),
        ("1 2", THREE, {1: 0, 2: 1}),
        ("1:Katze 2:Hund 3:Fuchs", PETS, {1: 0, 2: 1, 3: 2}),
        # Roboflow's supercategory takes no place, even under the name of a class.
        ("-0:pets:none 1:a:pets 2:b:pets", UNKNOWN, {1: 0, 2: 1}),
        ("-0:a:none -1:a:a 2:b:a", THREE, {2: 1}),
        ("-0:background 1:a -2:b 3:c", THREE, {1: 0, 3: 2}),
        # In a subset of COCO the unused categories keep their places.
        ("-1:person:person -2:bicycle:vehicle 3:car:vehicle", THREE, {3: 2}),
        ("-1:person:person -2:bicycle:vehicle 3:car:vehicle", UNKNOWN, {3: 2}),
        # One name that is spelt differently does not cost the others their matches.
        ("1:fox 2:hound 3:cat", PETS, {1: 2, 2: 1, 3: 0}),
        ("-1:cat 2:hound 3:vixen", PETS, {2: 1, 3: 2}),
    ],
)
def test_id_order_draws_a_warning(text, classes, expected):
    matched, [warning] = match(text, classes)
    assert matched == expected
    assert "in the order of their ids" in warning


def test_the_warning_shows_each_guess():
    _, [warning] = match("1:fox 2:hound 3:cat", PETS)
    assert ": 'hound' is class 1 (dog). " in warning


def test_a_category_that_the_model_lacks_is_left_out():
    matched, [warning] = match("1:owl 2:fox 3:dog 4:cat", PETS)
    assert matched == {1: None, 2: 2, 3: 1, 4: 0}
    assert warning.endswith("left out: 'owl'.")
