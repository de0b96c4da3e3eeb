# An LSTM, GRU or plain RNN, for any sequence.
_target_: trainer.models.recurrent.Recurrent
