"""A whole TF1 program with our Saver. Kill it at any time, and run it again.

It snapshots the lines of a text file, trains a stack of dropout LSTM cells on them, and at the end
writes a frozen graph and a SavedModel. TF1's cells need `pip install tf-keras`.

python examples/graph_saver.py TEXT_FILE RUN_DIR [STEPS]
"""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import tensorflow.compat.v1 as tf

import tf_ckpt_ext as tce

text_file, directory = sys.argv[1:3]
last_step = int(sys.argv[3]) if len(sys.argv) > 3 else 200
WIDTH = 24

# Each start prepares the data again. A position knows the snapshot by its content.
lines = tf.data.TextLineDataset(text_file).filter(lambda line: tf.strings.length(line) > 1)
rows = lines.map(lambda line: tf.io.decode_raw(line + " " * WIDTH, tf.uint8)[:WIDTH])
tce.save_dataset(rows, f"{directory}/rows")

tf.disable_eager_execution()
batches = tce.load_dataset(f"{directory}/rows").shuffle(1000).repeat().batch(16)
iterator = tf.data.make_initializable_iterator(tce.reproducible(batches))
tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, tce.IteratorSaveable(iterator))

ids = tf.placeholder_with_default(tf.cast(iterator.get_next(), tf.int32), [None, WIDTH], "ids")
keep = tf.placeholder_with_default(1.0, [], "keep")
cell = tce.rnn.MultiRNNCell(
    [tce.rnn.DropoutWrapper(tf.nn.rnn_cell.LSTMCell(32), output_keep_prob=keep) for _ in range(2)]
)
outputs, _ = tf.nn.dynamic_rnn(cell, tf.one_hot(ids[:, :-1], 256), dtype=tf.float32)
logits = tf.matmul(outputs, tf.get_variable("output", [32, 256]), name="logits")
loss = tf.losses.sparse_softmax_cross_entropy(ids[:, 1:], logits)
global_step = tf.train.get_or_create_global_step()
train = tf.train.AdamOptimizer(0.01).minimize(loss, global_step)

saver = tce.Saver(max_to_keep=2, adopt_existing=True)
with tf.Session() as session:
    session.run([tf.global_variables_initializer(), iterator.initializer])
    if latest := tce.latest_checkpoint(directory):
        saver.restore(session, latest)
    for step in range(session.run(global_step) + 1, last_step + 1):
        value, _ = session.run([loss, train], {keep: 0.8})
        print(f"step {step}: loss {value:.8f}", flush=True)
        if step % 20 == 0 or step == last_step:
            saver.save(session, f"{directory}/model", step)

    frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["logits"])
    tf.io.write_graph(frozen, directory, "frozen.pb", as_text=False)
    if tf.gfile.Exists(f"{directory}/export"):
        tf.gfile.DeleteRecursively(f"{directory}/export")
    tf.saved_model.simple_save(session, f"{directory}/export", {"ids": ids}, {"logits": logits})
