from asthma_tf.tables import column_names


def test_name_that_only_contains_trait_word_is_not_matched():
    names = ["hospital_admissions", "clinic_visits", "name", "sex_hormones"]
    assert column_names.get_matching_columns(names) == ()
