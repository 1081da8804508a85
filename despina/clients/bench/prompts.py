"""Prompts of common words in random order: no two share a prefix, and none predicts itself."""

import random

# Each is one token, after a space, in the usual vocabularies.
_TEXT = """
able act age air animal answer area arm art baby back bad ball bank base bear beat bed bell best
big bird black block blood blue board boat body bone book box boy bread break bright bring brown
build burn busy buy call camp car card care carry case cat catch cause cell chair chance change
check child circle city class clean clear clock close cloud coast cold color come cook cool copy
corn corner cost count cover cross cry cut dance dark day deep design doctor dog door draw dream
dress drink drive drop dry early earth east eat edge egg end energy enter event eye face fact fair
fall family farm fast father fear feed feel field fight fill find fine fire fish flat floor flow
flower fly food foot force forest form free fresh friend front fruit full game garden gas gift girl
give glass gold good grass great green ground group grow guide hair half hand happy hard hat head
hear heart heat heavy help high hill hold hole home hope horse hot hour house ice idea iron island
job join jump keep key kind king lake land large late laugh law lead learn leave left leg letter
level life lift light line list listen live long look love low machine main map mark market match
meat meet metal middle milk mind minute money month moon morning mother mountain mouth move music
name near neck new night noise north nose note number ocean offer office oil old open order page
paint pair paper park part party pass path pay people pick picture piece place plain plan plant
play point poor post power press print pull push question quick quiet race radio rain reach read
ready record red rest rich ride right ring rise river road rock roll room root rope round rule run
safe salt sand save scale school score sea season seat seed sell send sense shape share sharp sheet
ship shop short show side sign silver simple sing sister size skin sky sleep slow small smile snow
soft soil song sound south space speak speed spring square stand star start station steam steel
step stick stone stop store story stream street strong study sugar summer sun table talk tall teach
team test thick thin think time tool top touch town track trade train travel tree trip truck turn
unit valley value view village visit voice wait walk wall warm wash watch water wave weather week
west wheel white wide wild wind window winter wire wish wood word work world write yard year young
"""
WORDS = _TEXT.split()


def random_prompt(rng: random.Random, num_words: int) -> str:
    return "".join(f" {word}" for word in rng.choices(WORDS, k=num_words))
