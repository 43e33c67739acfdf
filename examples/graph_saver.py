"""A TF1 program with our Saver. Each run trains 50 more steps, from the place in the data too.

python examples/graph_saver.py RUN_DIR
"""

import sys

import tensorflow.compat.v1 as tf

import tf_ckpt_ext as tce

tf.disable_eager_execution()
directory = sys.argv[1]

inputs = tf.data.Dataset.range(100).map(lambda n: tf.cast(n, tf.float32) / 100)
iterator = tf.data.make_initializable_iterator(inputs.shuffle(100, seed=1).repeat().batch(8))
tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, tce.IteratorSaveable(iterator))

x = iterator.get_next()
slope = tf.get_variable("slope", initializer=0.0)
step = tf.train.get_or_create_global_step()
train = tf.train.AdamOptimizer(0.05).minimize(tf.reduce_mean((slope * x - 3 * x) ** 2), step)

saver = tce.Saver(max_to_keep=2, adopt_existing=True)
with tf.Session() as session:
    if latest := tce.latest_checkpoint(directory):
        saver.restore(session, latest)
    else:
        session.run([tf.global_variables_initializer(), iterator.initializer])
    for _ in range(50):
        session.run(train)
    path = saver.save(session, f"{directory}/model", step)
    print(f"slope {session.run(slope):.4f}, saved as {path}")
