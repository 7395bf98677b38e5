"""Emulates TF Serving with a v1 Session that is fed PredictRequest messages. Never imports asthma_tf.

python serving_runtime.py EXPORT REQUESTS.tfrecord RESPONSES.tfrecord
"""

import sys

import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

export_directory, request_file, response_file = sys.argv[1:]
warmup_file = f"{export_directory}/assets.extra/tf_serving_warmup_requests"
logs = [
    prediction_log_pb2.PredictionLog.FromString(record.numpy())
    for record in tf.data.TFRecordDataset([warmup_file, request_file])
]
with tf.compat.v1.Session(graph=tf.Graph()) as session, tf.io.TFRecordWriter(response_file) as writer:
    signatures = tf.compat.v1.saved_model.load(session, ["serve"], export_directory).signature_def
    for log in logs:
        request = log.predict_log.request
        signature = signatures[request.model_spec.signature_name or "serving_default"]
        feeds = {
            signature.inputs[name].name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()
        }
        outputs = session.run({name: output.name for name, output in signature.outputs.items()}, feeds)
        tensors = {name: tf.make_tensor_proto(value) for name, value in outputs.items()}
        writer.write(predict_pb2.PredictResponse(outputs=tensors).SerializeToString())
assert "asthma_tf" not in sys.modules
