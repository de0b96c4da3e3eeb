# A linear model of a whole document's words, pairs of words and runs of characters, weighted by TF-IDF.
_target_: trainer.models.bag_of_words.BagOfWords
