"""Decides whether the claimed derivatives are the measured ones, and how small an error would show.

A *claimed* derivative is the analytic one, which the backward or the forward-mode rule under test
gives. A *measured* derivative comes from finite differences of f.

    procedure     the order of a whole check; start here
    point         one set of inputs, with f and the cotangents there
    claimed       runs the rule under test
    values        checks the values that f returns
    contract      checks what any backward must do, such as be linear in its cotangent
    point_check   chooses the directions at one point, and passes or fails each input
    comparison    compares claimed and measured derivatives, as intervals
    confirmation  makes sure that a mismatch is a mistake, and no effect of rounding
    resolution    works out how large an error could have gone unseen
    outcome       the records of what was found
"""
